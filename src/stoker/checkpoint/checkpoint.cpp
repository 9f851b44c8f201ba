#include "stoker/checkpoint/checkpoint.h"

#include <algorithm>
#include <cctype>
#include <list>
#include <set>

#include "stoker/core/errors.h"
#include "stoker/io/checksum.h"
#include "stoker/io/state_encoding.h"
#include "stoker/runtime/spill.h"

namespace stoker::checkpoint {
namespace {

namespace fs = std::filesystem;

io::EncodedState encode_part(const std::string& name, const State& state) {
  return in_context("cannot save the part '" + name + "'", [&] { return io::encode(state); });
}

/// "model.safetensors", or "model.1.safetensors" while an earlier checkpoint has that name.
std::string free_name(const Path& directory, const std::string& part,
                      std::set<std::string>& taken) {
  std::string stem = lower_case(part.substr(0, 64));
  std::ranges::replace_if(stem, [](unsigned char c) { return c > 127 || !std::isalnum(c); }, '_');
  std::string name = stem + ".safetensors";
  for (int i = 1; fs::exists(directory / name) || !taken.insert(name).second; ++i) {
    name = c10::str(stem, '.', i, ".safetensors");
  }
  return name;
}

std::vector<Path> files_of_checkpoint_in(const Path& directory) {
  std::vector<Path> files;
  try {
    if (!Manifest::is_in(directory)) return files;
    for (const Manifest::Part& part : Manifest::read(directory).parts) {
      if (part.file) files.push_back(directory / part.file->name);
    }
  } catch (const Damaged&) {
    return {};  // Which files were its own is not known, so they stay.
  }
  return files;
}

NamedTensors verified_tensors(const Path& directory, const Manifest::File& file) {
  const Path path = directory / file.name;
  TORCH_CHECK_VALUE(fs::exists(path), "'", file.name, "' is missing");
  TORCH_CHECK_VALUE(std::cmp_equal(fs::file_size(path), file.bytes), "'", file.name, "' has ",
                    fs::file_size(path), " bytes, but was written with ", file.bytes);
  io::SafetensorsFile read = io::read_safetensors(path);
  TORCH_CHECK_VALUE(io::to_hex(read.crc32c) == file.crc32c, "'", file.name,
                    "' does not match its checksum");
  return std::move(read.tensors);
}

}  // namespace

Snapshot::Snapshot(const State& parts, bool is_best) : manifest_{.is_best = is_best} {
  for (const auto& [name, state] : parts.dict()) {
    io::EncodedState encoded = encode_part(name, state);
    images_.emplace_back();
    if (!encoded.tensors.empty()) images_.back() = io::image_of(encoded);
    manifest_.parts.push_back({name, std::move(encoded.structure)});
  }
}

void Snapshot::write(const Path& directory) const {
  const runtime::Sweeping in_case_of_offload;
  io::make_directories(directory);
  const std::vector<Path> replaced = files_of_checkpoint_in(directory);
  for (const Path& path : fs::directory_iterator(directory)) {
    if (io::PendingFile::is_temporary(path)) fs::remove(path);
  }

  Manifest manifest = manifest_;
  std::list<io::PendingFile> files;
  std::set<std::string> names;
  for (size_t i = 0; i < images_.size(); ++i) {
    const std::optional<io::SafetensorsImage>& image = images_[i];
    if (!image) continue;
    const std::string name = free_name(directory, manifest.parts[i].name, names);
    manifest.parts[i].file = {name, std::ssize(image->bytes()),
                              io::to_hex(io::crc32c(image->bytes()))};
    files.emplace_back(directory / name)->write_uncached(image->bytes());
    files.back()->sync();
  }
  // The manifest is the last to be renamed, and that is the moment at which the save happens.
  files.emplace_back(directory / Manifest::kName)->write(manifest.text());
  for (io::PendingFile& file : files) file.commit();
  for (const Path& path : replaced) {
    if (std::error_code ignored; !names.contains(path.filename())) fs::remove(path, ignored);
  }
}

void check_can_save(const State& parts) {
  Manifest manifest;
  for (const auto& [name, state] : parts.dict()) {
    manifest.parts.push_back({name, encode_part(name, state).structure});
  }
  manifest.text();
}

Worker& writer() {
  static Worker worker;
  return worker;
}

State read(const Path& directory, const std::vector<std::string>& only) {
  State::Dict parts;
  for (const Manifest::Part& part : Manifest::read(directory).parts) {
    if (!only.empty() && std::ranges::count(only, part.name) == 0) continue;
    try {
      const NamedTensors tensors =
          part.file ? verified_tensors(directory, *part.file) : NamedTensors();
      parts.emplace_back(part.name, io::decode(part.state, tensors));
    } catch (const c10::ValueError& error) {
      throw Damaged(directory, message_of(error));
    }
  }
  return parts;
}

void remove(const Path& directory) {
  fs::remove(directory / Manifest::kName);
  fs::remove_all(directory);
}

}  // namespace stoker::checkpoint
