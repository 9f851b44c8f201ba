#include "stoker/io/state_file.h"

#include <algorithm>
#include <unordered_map>

#include "stoker/core/text.h"
#include "stoker/io/file.h"
#include "stoker/io/state_encoding.h"
#include "stoker/io/torch_file.h"

namespace stoker::io {
namespace {

constexpr const char* kStructureKey = "stoker.state.v1";

/// Whether its tensors' names say all there is to say.
bool is_flat(const State& state, const EncodedState& encoded) {
  const auto* dict = state.as<State::Dict>();
  return dict && dict->size() == encoded.tensors.size() + encoded.ties.size() &&
         std::ranges::all_of(*dict, [](const auto& entry) {
           const auto* tensor = entry.second.template as<at::Tensor>();
           return tensor && tensor->defined() && !tensor->is_sparse() &&
                  safetensors_can_hold(tensor->scalar_type()) && entry.first != "__metadata__";
         });
}

State flat_state(SafetensorsFile file) {
  const std::unordered_map<std::string, at::Tensor> stored(file.tensors.begin(),
                                                           file.tensors.end());
  for (const auto& [name, kept] : file.metadata) {
    if (name != "format" && stored.contains(kept) && !stored.contains(name)) {
      file.tensors.emplace_back(name, stored.at(kept));
    }
  }
  return State::of(file.tensors);
}

/// A safetensors header's length could begin as a zip or a pickle does, but its ninth byte is '{'.
bool looks_like_torchs(const Path& path) {
  const File file(path, File::Mode::read);
  const std::string start = file.read(0, std::min<int64_t>(file.size(), 9));
  return (start.starts_with("PK") || start.starts_with('\x80')) && !start.ends_with('{');
}

}  // namespace

void write_state_file(const Path& path, const State& state) {
  const std::string ending = lower_case(path.extension().string());
  if (ending == ".pt" || ending == ".ckpt") return write_torch_file(path, state);
  const EncodedState encoded = encode(state);
  Metadata more;
  if (!is_flat(state, encoded)) more.emplace_back(kStructureKey, encoded.structure.dump());
  image_of(encoded, more).write(path);
}

State read_state_file(const Path& path) {
  if (looks_like_torchs(path)) return read_torch_file(path);
  SafetensorsFile file = read_safetensors(path);
  const auto structure =
      std::ranges::find(file.metadata, kStructureKey, &Metadata::value_type::first);
  if (structure == file.metadata.end()) return flat_state(std::move(file));
  return reading(
      path, [&] { return decode(Json::parse(structure->second, Json::kAnyNumber), file.tensors); });
}

}  // namespace stoker::io
