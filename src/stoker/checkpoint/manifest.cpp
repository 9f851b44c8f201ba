#include "stoker/checkpoint/manifest.h"

#include "stoker/core/errors.h"
#include "stoker/io/checksum.h"
#include "stoker/io/file.h"
#include "stoker/io/json_fields.h"

namespace stoker::checkpoint {
namespace {

using io::field;

constexpr const char* kFormat = "stoker-checkpoint";

/// Of the content and not of the bytes, so that changed line endings do no harm.
std::string checksum_of(Json::Object entries) {
  std::erase_if(entries, [](const auto& entry) { return entry.first == "crc32c"; });
  return io::to_hex(io::crc32c(Json(std::move(entries)).dump()));
}

Manifest::File file_from(const Json& json) {
  const auto& name = field<std::string>(json, "name");
  TORCH_CHECK_VALUE(name.ends_with(".safetensors") && Path(name.c_str()).filename() == name, "'",
                    name, "' is not the name of a safetensors file beside it");
  return {name, field<int64_t>(json, "bytes"), field<std::string>(json, "crc32c")};
}

Json json_of(const Manifest::File& file) {
  return Json::Object{{"name", file.name}, {"bytes", file.bytes}, {"crc32c", file.crc32c}};
}

std::map<std::string, std::string> texts_in(const Json& json, std::string_view key) {
  std::map<std::string, std::string> texts;
  for (const auto& [name, text] : field<Json::Object>(json, key)) {
    texts[name] = io::expect<std::string>(&text, name);
  }
  return texts;
}

Manifest manifest_from(const Json& json) {
  const auto& crc32c = field<std::string>(json, "crc32c");
  TORCH_CHECK_VALUE(crc32c == checksum_of(*json.as<Json::Object>()),
                    "it does not match its checksum");
  Manifest manifest{.is_best = field<bool>(json, "is_best"), .crc32c = crc32c};
  if (const Json* frozen = io::find(json, "frozen")) {
    manifest.frozen = {file_from(*frozen), texts_in(*frozen, "digests")};
  }
  for (const auto& [name, part] : field<Json::Object>(json, "parts")) {
    const Json* state = io::find(part, "state");
    TORCH_CHECK_VALUE(state, "the part '", name, "' has no state");
    manifest.parts.push_back({name, *state});
    if (const Json* file = io::find(part, "file")) manifest.parts.back().file = file_from(*file);
    if (io::find(part, "frozen")) manifest.parts.back().frozen = texts_in(part, "frozen");
    if (io::find(part, "sealed")) {
      for (const auto& [tensor, file] : field<Json::Object>(part, "sealed")) {
        manifest.parts.back().sealed[tensor] = file_from(file);
      }
    }
    for (const auto& tensor : manifest.parts.back().frozen) {
      TORCH_CHECK_VALUE(manifest.frozen && manifest.frozen->digests.contains(tensor.second),
                        "the frozen weight '", tensor.second, "' is not listed");
    }
  }
  return manifest;
}

template <class Work>
auto or_damaged(const Path& directory, const Work& work) {
  try {
    return work();
  } catch (const c10::ValueError& error) {
    throw Damaged(directory, c10::str(Manifest::kName, ": ", message_of(error)));
  }
}

/// A manifest's lists may be as long as a state's, so only text that does not end as one does is
/// held to the usual number of values.
Json parse_manifest(std::string_view text) {
  constexpr size_t kEndingBytes = 40;
  const std::string_view ending = text.substr(text.size() - std::min(text.size(), kEndingBytes));
  const bool has_checksum = ending.find("\"crc32c\"") != std::string_view::npos;
  return Json::parse(text, has_checksum ? Json::kAnyNumber : Json::kMaxValues);
}

Manifest read_manifest(const Path& directory) {
  const Path path = directory / Manifest::kName;
  const Json json = or_damaged(
      directory, [&] { return parse_manifest(io::read_file(path, Manifest::kMaxBytes)); });
  const Json* format = io::find(json, "format");
  const bool says_ours =
      format && format->as<std::string>() && *format->as<std::string>() == kFormat;
  TORCH_CHECK_VALUE(says_ours || (io::find(json, "parts") && io::find(json, "crc32c")),
                    io::quoted(path), " is some other program's file; use another directory");
  // Before the checksum, which a later format may compute otherwise.
  const int64_t version = or_damaged(directory, [&] { return field<int64_t>(json, "version"); });
  TORCH_CHECK_VALUE(version <= Manifest::kVersion, "the checkpoint ", io::quoted(directory),
                    " has format version ", version, ", which is newer than this Stoker's ",
                    Manifest::kVersion, "; upgrade Stoker");
  return or_damaged(directory, [&] { return manifest_from(json); });
}

}  // namespace

Damaged::Damaged(const Path& directory, const std::string& cause)
    : ValueError({__func__, __FILE__, __LINE__},
                 c10::str("the checkpoint ", io::quoted(directory), " is damaged: ", cause)) {}

bool Manifest::is_in(const Path& directory) { return exists(directory / kName); }

Manifest Manifest::read(const Path& directory) {
  try {
    return read_manifest(directory);
  } catch (const std::bad_alloc&) {
    // Not Damaged, which would set aside a checkpoint that may be whole.
    io::refuse_for_memory(directory / kName);
  }
}

std::optional<Manifest> Manifest::try_read(const Path& directory) {
  try {
    return is_in(directory) ? std::optional(read(directory)) : std::nullopt;
  } catch (const Damaged&) {
    return std::nullopt;
  }
}

std::string Manifest::text() const {
  Json::Object described;
  bool has_sealed = false;
  for (const auto& [name, state, file, shared, sealed] : parts) {
    Json::Object part;
    if (file) part.emplace_back("file", json_of(*file));
    if (!shared.empty()) part.emplace_back("frozen", Json::Object(shared.begin(), shared.end()));
    if (!sealed.empty()) {
      Json::Object files;
      for (const auto& [tensor, own] : sealed) files.emplace_back(tensor, json_of(own));
      part.emplace_back("sealed", std::move(files));
      has_sealed = true;
    }
    part.emplace_back("state", state);
    described.emplace_back(name, std::move(part));
  }
  const bool has_shards = std::ranges::count(parts, kShards, &Part::name) > 0;
  const int64_t version = has_sealed ? 4 : frozen || has_frozen_shards ? 3 : has_shards ? 2 : 1;
  Json::Object entries{{"format", kFormat}, {"version", version}, {"is_best", is_best}};
  if (frozen) {
    Json::Object shared = *json_of(frozen->file).as<Json::Object>();
    shared.emplace_back("digests", Json::Object(frozen->digests.begin(), frozen->digests.end()));
    entries.emplace_back("frozen", std::move(shared));
  }
  entries.emplace_back("parts", std::move(described));
  entries.emplace_back("crc32c", checksum_of(entries));
  std::string text = Json(std::move(entries)).dump(1) + "\n";
  TORCH_CHECK_VALUE(std::ssize(text) <= kMaxBytes, "the state's plain values take ", text.size(),
                    " bytes, and the limit is ", kMaxBytes, "; keep long lists as tensors");
  in_context("the state has a repeated key, or text that is not UTF-8",
             [&] { parse_manifest(text); });
  return text;
}

}  // namespace stoker::checkpoint
