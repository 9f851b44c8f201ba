#include "stoker/checkpoint/weights.h"

#include <unordered_map>
#include <unordered_set>

#include "stoker/checkpoint/checkpoint.h"
#include "stoker/checkpoint/series.h"
#include "stoker/core/text.h"
#include "stoker/io/file.h"
#include "stoker/io/json_fields.h"
#include "stoker/io/state_file.h"

namespace stoker {
namespace {

constexpr size_t kKeysShown = 8;

std::string listed(const char* kind, const std::vector<std::string>& keys) {
  const size_t shown = std::min(keys.size(), kKeysShown);
  return c10::str(kind, " keys: '", c10::Join("', '", c10::ArrayRef(keys.data(), shown)), "'",
                  shown < keys.size() ? c10::str(" and ", keys.size() - shown, " more") : "");
}

State read_dict(const Path& path) {
  State state = io::read_state_file(path);
  TORCH_CHECK_VALUE(state.as<State::Dict>(), io::quoted(path), " holds ", state.describe(),
                    ", and not a state dict");
  return state;
}

State read_shards(const Path& index) {
  return io::reading(index, [&]() -> State {
    const Json json = Json::parse(io::read_file(index, io::kMaxHeaderBytes));
    std::unordered_map<std::string, std::unordered_map<std::string, State>> shards;
    State::Dict weights;
    for (const auto& [key, place] : io::field<Json::Object>(json, "weight_map")) {
      const auto& file = io::expect<std::string>(&place, key);
      TORCH_CHECK_VALUE(Path(file.c_str()).filename() == file, "the shard '", file,
                        "' is not in the index's own folder");
      if (!shards.contains(file)) {
        const State shard = read_dict(index.parent_path() / file);
        shards[file].insert(shard.dict().begin(), shard.dict().end());
      }
      TORCH_CHECK_VALUE(shards[file].contains(key), "the shard '", file, "' lacks '", key, "'");
      weights.emplace_back(key, shards[file][key]);
    }
    return weights;
  });
}

Path weights_in_folder(const Path& folder) {
  for (const char* name : {"model.safetensors", "model.safetensors.index.json", "pytorch_model.bin",
                           "pytorch_model.bin.index.json"}) {
    if (exists(folder / name)) return folder / name;
  }
  throw FileError(ENOENT, "find a checkpoint, model.safetensors or an index of shards in", folder);
}

/// Throws for a parameter of another shape. Buffers are left to the model, which may resize them.
KeyReport compare(const Model& model, const State& weights) {
  const State live = model.state_dict();
  const std::unordered_map<std::string, State> own(live.dict().begin(), live.dict().end());
  std::unordered_set<std::string> parameters;
  for (const auto& named : model.parameters()) parameters.insert(identity_of(named.second));

  KeyReport report;
  std::unordered_set<std::string> given_keys;
  std::unordered_set<std::string> given_tensors;
  for (const auto& [key, given] : weights.dict()) {
    given_keys.insert(key);
    const auto found = own.find(key);
    if (found == own.end()) {
      report.unexpected.push_back(key);
    } else if (const auto* tensor = found->second.as<at::Tensor>()) {
      const bool fits = given.as<at::Tensor>() && given.tensor().sizes() == tensor->sizes();
      TORCH_CHECK_VALUE(fits || !parameters.contains(identity_of(*tensor)), "'", key, "' is ",
                        given.describe(), ", but the model's has shape ", tensor->sizes(),
                        "; is it from another model?");
      given_tensors.insert(identity_of(*tensor));
    }
  }
  for (const auto& [key, entry] : live.dict()) {
    const auto* tensor = entry.as<at::Tensor>();
    if (!given_keys.contains(key) && !(tensor && given_tensors.contains(identity_of(*tensor)))) {
      report.missing.push_back(key);
    }
  }
  return report;
}

Stateful weights_with_report(const ModelRef& model, bool strict, KeyReport* result) {
  return {[model] { return model->state_dict(); },
          [=](const State& weights) {
            const KeyReport report = compare(*model, weights);
            TORCH_CHECK_VALUE(!strict || (report.missing.empty() && report.unexpected.empty()),
                              report.text(), "; is it from another model?");
            if (result) *result = report;
            model->load_state_dict(weights);
          }};
}

}  // namespace

std::string KeyReport::text() const {
  std::vector<std::string> lists;
  if (!missing.empty()) lists.push_back(listed("missing", missing));
  if (!unexpected.empty()) lists.push_back(listed("unexpected", unexpected));
  return lists.empty() ? "all keys matched" : c10::Join("; ", lists);
}

State read_weights(const Path& path) {
  if (const std::optional<Path> found = checkpoint::try_locate(path)) {
    return checkpoint::read(*found, {"model"})["model"];
  }
  const Path file = is_directory(path) ? weights_in_folder(path) : path;
  return lower_case(file.extension().string()) == ".json" ? read_shards(file) : read_dict(file);
}

KeyReport load_weights(const ModelRef& model, const Path& path, bool strict) {
  KeyReport report;
  checkpoint::install_weights(weights_with_report(model, strict, &report), read_weights(path),
                              io::quoted(path));
  return report;
}

void save_weights(const ModelRef& model, const Path& path) {
  checkpoint::writer().wait();
  io::write_state_file(path, model->state_dict());
}

void export_weights(const Path& checkpoint, const Path& path, bool ema) {
  if (!ema) return io::write_state_file(path, read_weights(checkpoint));
  const Path directory = checkpoint::locate(checkpoint);
  const auto parts = checkpoint::Manifest::read(directory).parts;
  TORCH_CHECK_VALUE(std::ranges::count(parts, "ema", &checkpoint::Manifest::Part::name) > 0,
                    "the checkpoint ", io::quoted(directory),
                    " has no EMA; export its plain weights");
  io::write_state_file(path, checkpoint::averaged_weights(directory));
}

namespace checkpoint {

Stateful weights_of(const ModelRef& model) {
  return weights_with_report(model, /*strict=*/true, nullptr);
}

void install_weights(Stateful model, const State& weights, const std::string& source) {
  restore({{"model", std::move(model)}}, State::Dict{{"model", weights}}, source);
}

State averaged_weights(const Path& directory) {
  const State parts = read(directory, {"model", "ema"});
  if (const State* ema = parts.find("ema")) {
    const NamedTensors averages = (*ema)["averages"].named_tensors();
    const std::unordered_map<std::string, at::Tensor> by_name(averages.begin(), averages.end());
    // In place, so that tied names follow.
    for (const auto& [name, weight] : parts["model"].named_tensors()) {
      if (const auto found = by_name.find(name); found != by_name.end())
        weight.copy_(found->second);
    }
  }
  return parts["model"];
}

}  // namespace checkpoint
}  // namespace stoker
