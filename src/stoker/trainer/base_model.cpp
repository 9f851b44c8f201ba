#include "stoker/trainer/base_model.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/allclose.h>

#include <limits>
#include <unordered_set>

#include "stoker/allocator/spill.h"
#include "stoker/core/state_index.h"
#include "stoker/quant/frozen.h"

namespace stoker::trainer {
namespace {

/// A model is mainly its base if that is so many times what is trained.
constexpr int64_t kLeastBaseToTrained = 4;

/// Of the buffers, only the codes of quantised weights. Others may come from the data.
NamedTensors base_weights(engine::Engine& engine) {
  std::unordered_set<std::string> parameters;
  for (const auto& named : engine.context.model->parameters()) parameters.insert(named.first);
  NamedTensors weights = engine.checkpointer.frozen_weights().live;
  std::erase_if(weights, [&](const auto& named) {
    const auto& [name, tensor] = named;
    return !parameters.contains(name) && !quant::holds_codes(name, tensor);
  });
  return weights;
}

std::string_view type_and_shape(std::string_view digest) {
  return digest.substr(0, digest.rfind(' '));
}

/// Weights that a script computes, as by an SVD, round differently on another machine.
bool is_same_to_rounding(const at::Tensor& weight, const State* saved) {
  const auto* other = saved ? saved->as<at::Tensor>() : nullptr;
  return other && other->sizes() == weight.sizes() && other->dtype() == weight.dtype() &&
         !is_fp8(weight.scalar_type()) &&
         at::allclose(weight.detach().cpu(), *other, /*rtol=*/1e-4, /*atol=*/1e-6);
}

}  // namespace

State base_of(engine::Engine& engine) {
  const auto on_disk = engine.checkpointer.spill_copies();
  const allocator::UnmapGuard in_case_of_offload;
  const NamedTensors weights = base_weights(engine);
  if (weights.empty()) return {};
  const std::vector<std::string> digests = checkpoint::digests_of(weights);
  State::Dict by_name;
  for (size_t i = 0; i < weights.size(); ++i) by_name.emplace_back(weights[i].first, digests[i]);
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const std::scoped_lock lock(generator.mutex());
  const at::Tensor state = generator.get_state();
  const uint64_t seed = generator.current_seed();
  // A seed that nothing has drawn from was set after the model was built.
  const bool has_drawn = !state.equal(at::detail::createCPUGenerator(seed).get_state());
  return State::Dict{{"digests", std::move(by_name)},
                     {"generator", has_drawn ? checkpoint::digests_of({{"", state}}).front() : ""},
                     // With no seed given, torch takes 64 random bits.
                     {"is_seeded", seed <= std::numeric_limits<uint32_t>::max()}};
}

int64_t check_base(engine::Engine& engine, const State& given, const State& parts,
                   const Path& run_dir) {
  const State* settings = parts.find("settings");
  const State* then = settings ? settings->find("base") : nullptr;
  if (!then || !given.find("base")) return 0;
  const State& base = given["base"];
  const StateIndex before((*then)["digests"]);
  const StateIndex now(base["digests"]);
  const StateIndex saved(parts["model"]);

  // Biases and norms often begin alike in any model, so it is the matrices that tell.
  std::vector<std::string> differing;
  int64_t matrices = 0;
  int64_t differing_matrices = 0;
  int64_t elements = 0;
  for (const auto& [name, weight] : base_weights(engine)) {
    elements += weight.numel();
    if (!before.find(name) || !now.find(name)) continue;
    const std::string& digest = now[name].text();
    if (type_and_shape(digest) != type_and_shape(before[name].text())) continue;
    if (weight.dim() > 1) ++matrices;
    if (digest == before[name].text() || is_same_to_rounding(weight, saved.find(name))) continue;
    differing.push_back(name);
    if (weight.dim() > 1) ++differing_matrices;
  }
  if (differing.empty()) return 0;

  int64_t trained = 0;
  for (const at::Tensor& parameter : engine.context.optimizer->parameters()) {
    if (parameter.requires_grad()) trained += parameter.numel();
  }
  const bool is_mainly_base = elements >= kLeastBaseToTrained * trained;
  const bool most_differ = 2 * differing_matrices > matrices;
  const std::string& generator = base["generator"].text();
  const bool drew_alike = !generator.empty() && generator == (*then)["generator"].text();
  const bool is_seeded = base["is_seeded"].flag() && (*then)["is_seeded"].flag();
  const State architecture = engine.checkpointer.architecture();
  const State* source = architecture.find("name_or_path");
  const bool is_pretrained = source && !source->text().empty();

  const std::string cause = c10::str(
      io::quoted(run_dir), " holds a run over a different base: this script gives other ",
      "values to ", differing.size(), " frozen weights, such as '", differing.front(), "'");
  const bool is_sure =
      drew_alike || (most_differ && (is_pretrained || (is_seeded && is_mainly_base)));
  TORCH_CHECK_VALUE(!is_sure, cause,
                    "; choose another run_dir, or call load() on the directory first to go on "
                    "with the base that it has");
  if (most_differ && is_mainly_base) {
    TORCH_WARN(cause, ". The script has no seed, so they may be random, and the run goes on with ",
               "its own. For a new base, choose another run_dir.");
  }
  return std::ssize(differing);
}

}  // namespace stoker::trainer
