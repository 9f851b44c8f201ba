#include "stoker/checkpoint/weights.h"

#include <map>
#include <unordered_map>
#include <unordered_set>

#include "stoker/checkpoint/checkpoint.h"
#include "stoker/checkpoint/series.h"
#include "stoker/core/state_index.h"
#include "stoker/core/text.h"
#include "stoker/io/file.h"
#include "stoker/io/json_fields.h"
#include "stoker/io/state_file.h"
#include "stoker/io/torch_file.h"

namespace stoker {
namespace {

constexpr size_t kKeysShown = 8;

std::string listed(const char* kind, const std::vector<std::string>& keys) {
  const size_t shown = std::min(keys.size(), kKeysShown);
  return c10::str(kind, " keys: '", c10::Join("', '", c10::ArrayRef(keys.data(), shown)), "'",
                  shown < keys.size() ? c10::str(" and ", keys.size() - shown, " more") : "");
}

/// Where Lightning keeps the weights among the rest of a run's state.
constexpr const char* kLightningsWeights = "state_dict";

State read_dict(const Path& path) {
  State state = io::looks_like_torchs(path) ? io::read_torch_file(path, kLightningsWeights)
                                            : io::read_state_file(path);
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
  // Those of Transformers, diffusers and PEFT.
  for (const std::string name :
       {"model.safetensors", "pytorch_model.bin", "diffusion_pytorch_model.safetensors",
        "diffusion_pytorch_model.bin", "adapter_model.safetensors", "adapter_model.bin"}) {
    for (const Path& file : {folder / name, folder / (name + ".index.json")}) {
      if (exists(file)) return file;
    }
  }
  throw FileError(ENOENT, "find a checkpoint, model.safetensors or an index of shards in", folder);
}

State read_as_stored(const Path& path) {
  if (const std::optional<Path> found = checkpoint::try_locate(path)) {
    return checkpoint::read(*found, {"model"})["model"];
  }
  const Path file = is_directory(path) ? weights_in_folder(path) : path;
  return lower_case(file.extension().string()) == ".json" ? read_shards(file) : read_dict(file);
}

/// Those of a Lightning checkpoint, without the prefix that torch.compile gives a module.
std::optional<State> lightnings_weights(const State& stored) {
  constexpr std::string_view kCompiled = "_orig_mod.";
  const State* inner = stored.find(kLightningsWeights);
  if (!inner || !inner->as<State::Dict>()) return std::nullopt;
  State::Dict weights = inner->dict();
  for (auto& entry : weights) {
    std::string& key = entry.first;
    for (size_t at = 0; (at = key.find(kCompiled)) != std::string::npos;) {
      key.erase(at, kCompiled.size());
    }
  }
  return weights;
}

/// The prefix under which a LightningModule's weights have most of the model's.
std::string prefix_of(const Model& model, const State& weights, const Path& path) {
  const State live = model.state_dict();
  const StateIndex own(live);
  std::map<std::string, int64_t> matches{{"", 0}};
  for (const auto& [key, given] : weights.dict()) {
    size_t start = 0;
    do {
      if (const State* entry = own.find(std::string_view(key).substr(start))) {
        // A shape that fits tells two layers of one class apart.
        matches[key.substr(0, start)] += entry->describe() == given.describe() ? 2 : 1;
      }
    } while ((start = key.find('.', start) + 1) > 0);
  }
  int64_t most = 0;
  for (const auto& match : matches) most = std::max(most, match.second);
  std::vector<std::string> best;
  for (const auto& [prefix, count] : matches) {
    if (count == most) best.push_back(prefix);
  }
  TORCH_CHECK_VALUE(best.size() == 1 || best.front().empty(), io::quoted(path),
                    " has weights for this model under each of '", c10::Join("', '", best),
                    "'; choose one as the prefix");
  return best.front();
}

State under_prefix(const State& weights, std::string prefix, const Path& path) {
  if (prefix.empty()) return weights;
  if (!prefix.ends_with('.')) prefix += '.';
  State::Dict inner;
  for (const auto& [key, entry] : weights.dict()) {
    if (key.starts_with(prefix)) inner.emplace_back(key.substr(prefix.size()), entry);
  }
  TORCH_CHECK_VALUE(!inner.empty(), io::quoted(path), " has no key that begins with '", prefix,
                    "'; `stoker inspect --tensors` lists those that it has");
  return inner;
}

/// Throws for a parameter of another shape. Buffers are left to the model, which may resize them.
KeyReport compare(const Model& model, const State& weights) {
  const State live = model.state_dict();
  const StateIndex own(live);
  std::unordered_set<std::string> parameters;
  for (const auto& named : model.parameters()) parameters.insert(identity_of(named.second));

  KeyReport report;
  std::unordered_set<std::string> given_keys;
  std::unordered_set<std::string> given_tensors;
  for (const auto& [key, given] : weights.dict()) {
    given_keys.insert(key);
    const State* entry = own.find(key);
    if (!entry) {
      report.unexpected.push_back(key);
    } else if (const auto* tensor = entry->as<at::Tensor>()) {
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
  const State stored = read_as_stored(path);
  return lightnings_weights(stored).value_or(stored);
}

KeyReport load_weights(const ModelRef& model, const Path& path, bool strict,
                       const std::string& prefix) {
  return checkpoint::load_weights_from(model, checkpoint::weights_for(model, path, prefix),
                                       io::quoted(path), strict);
}

void save_weights(const ModelRef& model, const Path& path) {
  checkpoint::writer().wait();
  io::write_state_file(path, model->state_dict());
}

void export_weights(const Path& checkpoint, const Path& path, bool ema) {
  io::write_state_file(path, checkpoint::weights_to_export(checkpoint, ema));
}

namespace checkpoint {

Stateful weights_of(const ModelRef& model) {
  return weights_with_report(model, /*strict=*/true, nullptr);
}

void install_weights(Stateful model, const State& weights, const std::string& source) {
  restore({{"model", std::move(model)}}, State::Dict{{"model", weights}}, source);
}

State weights_for(const ModelRef& model, const Path& path, const std::string& prefix) {
  const State stored = read_as_stored(path);
  const std::optional<State> inner = lightnings_weights(stored);
  if (!inner) return under_prefix(stored, prefix, path);
  return under_prefix(*inner, prefix.empty() ? prefix_of(*model, *inner, path) : prefix, path);
}

KeyReport load_weights_from(const ModelRef& model, const State& weights, const std::string& source,
                            bool strict) {
  KeyReport report;
  install_weights(weights_with_report(model, strict, &report), weights, source);
  return report;
}

State weights_to_export(const Path& path, bool ema) {
  if (!ema) return read_weights(path);
  const Path directory = locate(path);
  const auto parts = Manifest::read(directory).parts;
  TORCH_CHECK_VALUE(std::ranges::count(parts, "ema", &Manifest::Part::name) > 0, "the checkpoint ",
                    io::quoted(directory), " has no EMA; export its plain weights");
  return averaged_weights(directory);
}

State averaged_weights(const Path& directory, const FrozenWeights& frozen) {
  const State parts = read(directory, {"model", "ema"}, frozen);
  if (const State* ema = parts.find("ema")) {
    const NamedTensors averages = (*ema)["averages"].named_tensors();
    const std::unordered_map<std::string, at::Tensor> by_name(averages.begin(), averages.end());
    // In place, so that tied names follow.
    for (const auto& [name, weight] : parts["model"].named_tensors()) {
      const auto found = by_name.find(name);
      if (found == by_name.end()) continue;
      const at::Tensor& average = found->second;
      // Tied names of a complex weight may be views, which share only their memory.
      if (weight.options().type_equal(average.options()) && weight.sizes() == average.sizes() &&
          !weight.is_complex()) {
        weight.set_data(average);
      } else {
        weight.copy_(average);
      }
    }
  }
  return parts["model"];
}

}  // namespace checkpoint
}  // namespace stoker
