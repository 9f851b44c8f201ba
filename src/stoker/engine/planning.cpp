#include <c10/core/GradMode.h>

#include "stoker/accelerator.h"
#include "stoker/core/random.h"
#include "stoker/engine/budget_keeper.h"
#include "stoker/engine/config.h"
#include "stoker/engine/loss.h"
#include "stoker/engine/pieces.h"
#include "stoker/hardware.h"
#include "stoker/memory/plan/budget.h"
#include "stoker/precision.h"

namespace stoker {
namespace {

using namespace engine;

at::Device device_of(const Model& model) {
  const NamedTensors parameters = model.parameters();
  return parameters.empty() ? at::kCPU : parameters.front().second.device();
}

/// While it lives, the model has the types that a policy gives it.
class CastWeights {
 public:
  CastWeights(const Model& model, std::optional<at::ScalarType> type) {
    if (!type) return;
    for (const NamedTensors& group : {model.parameters(), model.buffers()}) {
      for (const auto& [name, tensor] : group) {
        originals_.push_back({tensor, tensor.variable_data(), tensor.grad()});
      }
    }
    cast_weights(model, *type);
  }

  ~CastWeights() {
    for (const auto& [tensor, data, gradient] : originals_) {
      if (tensor.dtype() == data.dtype()) continue;
      tensor.set_data(data);
      tensor.mutable_grad() = gradient;
    }
  }

  CastWeights(const CastWeights&) = delete;
  CastWeights& operator=(const CastWeights&) = delete;

 private:
  std::vector<std::array<at::Tensor, 3>> originals_;
};

/// All that an Accelerator would set up, for as long as a plan is being made.
struct DryRun {
  DryRun(const ModelRef& model, const OptimizerRef& optimizer, const Forward& forward,
         const PlanOptions& options)
      : config((options.config.validate(), options.config)),
        state{
            model, optimizer, options.ema, device_of(*model), options.host, config.fused_optimizer},
        budget(options.budget == OptionValue()
                   ? memory::budget_bytes("memory_budget", config.memory_budget, state.device)
                   : memory::budget_bytes("budget", options.budget, state.device)),
        precision(Precision::choose(config.dtype, *model, state.device)),
        cast((memory::prepare_to_count(state.device), *model), precision.weights),
        scope(scope_settings_for(config, precision, state.device)),
        target(probe_target_of(state, scope, [&](const Tree& batch) {
          return outcome_of(forward, batch, precision);
        })) {
    Compilation::choose(config, precision, state.device, "a plan cannot be made for compiled code");
  }

  Tree prepare(const Tree& batch) const { return prepared(batch, state.device, precision); }

  memory::Limit limit() const {
    const int64_t free = memory_of(state.device).free_bytes;
    return {free, free};
  }

  const c10::AutoGradMode with_gradients{true};
  const AcceleratorConfig& config;
  memory::TrainState state;
  std::optional<int64_t> budget;
  Precision precision;
  CastWeights cast;
  dispatch::ScopeSettings scope;
  memory::ProbeTarget target;
  dispatch::AppliedGpuSettings on_gpu = apply_gpu_settings(config, state.device);
};

/// Doubles, and then bisects. 0 if nothing fits.
int64_t largest_that(const std::function<bool(int64_t)>& fits, const int64_t& most) {
  int64_t low = 0;
  int64_t high = std::min<int64_t>(2, most);  // BatchNorm refuses a single row.
  for (; fits(high); high = std::min(2 * high, most)) {
    if (high >= most) return most;
    low = high;
  }
  for (high = std::min(high, most); high - low > 1;) {
    const int64_t middle = low + (high - low) / 2;
    (fits(middle) ? low : high) = middle;
  }
  return low;
}

}  // namespace

TrainingPlan plan(const ModelRef& model, const OptimizerRef& optimizer, const Tree& batch,
                  const Forward& forward, const PlanOptions& options) {
  const DryRun run(model, optimizer, forward, options);
  memory::Estimator estimator(
      run.target, [&](int64_t rows) { return run.prepare(piece_of(batch, 0, rows)); }, run.limit());
  const memory::Planner planner(
      plan_request_for(batch, run.state, run.config, run.scope, run.budget),
      run.state.static_memory(), [&](int64_t rows) { return estimator.at(rows); });
  TORCH_CHECK_VALUE(planner.cheapest(), planner.refusal());
  return *planner.cheapest();
}

int64_t find_batch_size(const ModelRef& model, const OptimizerRef& optimizer,
                        const std::function<Tree(int64_t)>& make_batch, const Forward& forward,
                        const PlanOptions& options, std::optional<int64_t> max_batch_size) {
  at_least(1).check("max_batch_size", value_of(max_batch_size));
  const DryRun run(model, optimizer, forward, options);
  const memory::StaticMemory static_memory = run.state.static_memory();
  const int64_t budget =
      run.budget.value_or(run.limit().room_bytes / 10 * 9 + run.state.resident_bytes());
  int64_t most = max_batch_size.value_or(int64_t{1} << 30);
  int64_t found = 0;
  int64_t need = 0;

  run_and_restore(global_generators(run.state.device, run.state.host), [&] {
    const Tree one = make_batch(1);
    const bool leads_with_rows = rows_of(one) == 1;
    memory::Estimator estimator(
        run.target, [&](int64_t rows) { return run.prepare(make_batch(rows)); }, run.limit());
    int64_t most_seen = 1;
    const auto fits = [&](int64_t rows) {
      if (rows > 1 && bytes_in(one) > budget / rows) return false;
      if (leads_with_rows && rows > most_seen) {
        most_seen = rows_of(make_batch(rows));
        if (most_seen < rows) most = rows = most_seen;
      }
      const memory::Profile profile = estimator.at(rows);
      const memory::PeakSimulator simulator(profile, static_memory, bytes_in(one) * rows,
                                            /*pieces=*/1, run.config.grad_accum_steps > 1);
      const int64_t blocks = run.config.gradient_checkpointing ? std::ssize(profile.blocks) : 0;
      need = memory::Planner::with_margin(
          simulator.under({.recomputed_blocks = blocks}).parts.total());
      return need <= budget;
    };
    found = largest_that(fits, most);
  });
  TORCH_CHECK_VALUE(found > 0, "even a batch of 1 needs '", memory::as_budget(need),
                    "', and the budget is ", memory::in_units(budget),
                    "; raise it, or set memory_budget, which can recompute and offload");
  return found;
}

}  // namespace stoker
