#include "stoker/io/state_file.h"

#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/view_as_complex.h>
#include <ATen/ops/view_as_real.h>

#include <algorithm>
#include <cmath>
#include <unordered_map>
#include <unordered_set>

#include "stoker/core/overloaded.h"
#include "stoker/core/text.h"
#include "stoker/io/file.h"
#include "stoker/io/json_fields.h"
#include "stoker/io/torch_file.h"

namespace stoker::io {
namespace {

Json tagged(const char* tag, Json value) { return Json::Object{{tag, std::move(value)}}; }

class Encoder {
 public:
  EncodedState run(const State& state) {
    result_.structure = encode(state, "", 0);
    return std::move(result_);
  }

 private:
  Json encode(const State& state, const std::string& path, int depth) {
    TORCH_CHECK_VALUE(depth <= State::kMaxDepth, "'", path, "' is nested more than ",
                      State::kMaxDepth, " deep");
    const auto inner = [&](const State& entry, const std::string& key) {
      return encode(entry, depth == 0 ? key : path + "/" + key, depth + 1);
    };
    return std::visit(
        Overloaded{[](const auto& plain) -> Json { return plain; },
                   [](double real) -> Json {
                     if (std::isfinite(real)) return real;
                     return tagged("$float", std::isnan(real) ? "nan" : real > 0 ? "inf" : "-inf");
                   },
                   [&](const at::Tensor& tensor) { return encode(tensor, path); },
                   [&](const State::List& list) -> Json {
                     Json::Array entries;
                     for (const State& entry : list) {
                       entries.push_back(inner(entry, std::to_string(entries.size())));
                     }
                     return entries;
                   },
                   [&](const State::Dict& dict) -> Json {
                     Json::Object entries;
                     for (const auto& [key, entry] : dict) {
                       entries.emplace_back(key.starts_with('$') ? "$" + key : key,
                                            inner(entry, key));
                     }
                     return entries;
                   }},
        state.value());
  }

  Json encode(const at::Tensor& tensor, const std::string& path) {
    if (!tensor.defined()) return {};
    if (tensor.is_sparse()) {
      return tagged("$sparse",
                    Json::Array{encode(tensor._indices(), path + "/indices"),
                                encode(tensor._values(), path + "/values"),
                                Json::Array(tensor.sizes().begin(), tensor.sizes().end()),
                                tensor.is_coalesced()});
    }
    TORCH_CHECK_VALUE(tensor.layout() == at::kStrided && !tensor.is_meta() && !tensor.is_nested() &&
                          (tensor.is_complex() || safetensors_can_hold(tensor.scalar_type())),
                      "'", path, "' is a ", tensor.toString(),
                      ", which safetensors cannot hold; keep it as an ordinary tensor");
    if (!safetensors_can_hold(tensor.scalar_type())) {
      return tagged("$complex", encode(at::view_as_real(tensor.resolve_conj()), path));
    }
    std::string name = path;
    while (!names_.insert(name).second) name += '_';
    const auto [stored, is_new] = stored_as_.try_emplace(identity_of(tensor), name);
    if (is_new) {
      result_.tensors.emplace_back(name, tensor);
    } else {
      result_.ties.emplace_back(name, stored->second);
    }
    return tagged("$tensor", stored->second);
  }

  EncodedState result_;
  std::unordered_set<std::string> names_{"__metadata__"};
  std::unordered_map<std::string, std::string> stored_as_;
};

class Decoder {
 public:
  explicit Decoder(const NamedTensors& tensors) : tensors_(tensors.begin(), tensors.end()) {}

  State decode(const Json& json) const {
    return std::visit(Overloaded{[](const auto& plain) -> State { return plain; },
                                 [&](const Json::Array& entries) -> State {
                                   State::List list;
                                   for (const Json& entry : entries) list.push_back(decode(entry));
                                   return list;
                                 },
                                 [&](const Json::Object& entries) { return object(entries); }},
                      json.value());
  }

 private:
  State object(const Json::Object& entries) const {
    State::Dict dict;
    for (const auto& [key, entry] : entries) {
      const bool is_marked = key.starts_with('$');
      if (is_marked && !key.starts_with("$$")) return untagged(key, decode(entry));
      dict.emplace_back(key.substr(is_marked ? 1 : 0), decode(entry));
    }
    return dict;
  }

  State untagged(const std::string& tag, const State& value) const {
    if (tag == "$float") return std::strtod(value.text().c_str(), nullptr);
    if (tag == "$complex") return at::view_as_complex(value.tensor());
    if (tag == "$sparse") return sparse(value.list());
    TORCH_CHECK_VALUE(tag == "$tensor", "'", tag, "' is not a known kind of value");
    const auto found = tensors_.find(value.text());
    TORCH_CHECK_VALUE(found != tensors_.end(), "the tensor '", value.text(), "' is missing");
    return found->second;
  }

  static at::Tensor sparse(const State::List& parts) {
    TORCH_CHECK_VALUE(parts.size() == 4, "a sparse tensor has 4 parts, but found ", parts.size());
    const at::Tensor& indices = parts[0].tensor();
    const at::Tensor& values = parts[1].tensor();
    std::vector<int64_t> shape;
    for (const State& size : parts[2].list()) shape.push_back(size.count());
    // torch trusts the indices, so they are checked here.
    TORCH_CHECK_VALUE(indices.scalar_type() == at::kLong && indices.dim() == 2 &&
                          indices.size(0) <= std::ssize(shape) && values.dim() > 0 &&
                          values.size(0) == indices.size(1),
                      "a sparse tensor's indices do not fit its values");
    for (int64_t dim = 0; dim < indices.size(0); ++dim) {
      TORCH_CHECK_VALUE(
          !indices[dim].lt(0).logical_or(indices[dim].ge(shape[dim])).any().item<bool>(),
          "a sparse tensor has an index outside its shape");
    }
    return at::_sparse_coo_tensor_unsafe(indices, values, shape,
                                         values.options().layout(at::kSparse), parts[3].flag());
  }

  std::unordered_map<std::string, at::Tensor> tensors_;
};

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

Metadata metadata_for(const EncodedState& encoded, Metadata more) {
  more.emplace_back("format", "pt");
  const Metadata reserved = more;
  for (const auto& tie : encoded.ties) {
    if (std::ranges::count(reserved, tie.first, &Metadata::value_type::first) == 0) {
      more.push_back(tie);
    }
  }
  return more;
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

}  // namespace

EncodedState encode(const State& state) { return Encoder().run(state); }

State decode(const Json& structure, const NamedTensors& tensors) {
  return Decoder(tensors).decode(structure);
}

SafetensorsImage image_of(const EncodedState& encoded) {
  return {encoded.tensors, metadata_for(encoded, {})};
}

void write_state_file(const Path& path, const State& state) {
  const std::string ending = lower_case(path.extension().string());
  if (ending == ".pt" || ending == ".ckpt") return write_torch_file(path, state);
  const EncodedState encoded = encode(state);
  Metadata more;
  if (!is_flat(state, encoded)) more.emplace_back(kStructureKey, encoded.structure.dump());
  write_safetensors(path, encoded.tensors, metadata_for(encoded, std::move(more)));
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
