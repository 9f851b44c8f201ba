#include "stoker/engine/budget_keeper.h"

#include <c10/core/GradMode.h>

#include "stoker/engine/pieces.h"
#include "stoker/hardware.h"
#include "stoker/memory/plan/budget.h"

namespace stoker::engine {
namespace {

using memory::in_units;
using memory::Planner;

constexpr int kMostFailures = 8;

int64_t budget_of(const AcceleratorConfig& config, at::Device device) {
  memory::prepare_to_count(device);
  return memory::budget_bytes("memory_budget", config.memory_budget, device).value_or(0);
}

std::optional<Path> spill_dir_of(const AcceleratorConfig& config) {
  return config.spill_dir ? std::optional<Path>(*config.spill_dir) : std::nullopt;
}

}  // namespace

memory::ProbeTarget probe_target_of(const memory::TrainState& state,
                                    const dispatch::ScopeSettings& scope,
                                    const ForwardPass& forward) {
  return {state, scope, [forward](const Tree& batch) {
            Outcome outcome = forward(batch);
            return memory::ProbeTarget::Result{std::move(outcome.loss.mean),
                                               std::move(outcome.output)};
          }};
}

memory::PlanRequest plan_request_for(const Tree& batch, const memory::TrainState& state,
                                     const AcceleratorConfig& config,
                                     const dispatch::ScopeSettings& scope,
                                     std::optional<int64_t> budget) {
  return {.rows = rows_of(batch),
          .batch_bytes = bytes_in(batch),
          .grad_accum_steps = config.grad_accum_steps,
          .budget_bytes = budget,
          .recomputes_all = config.gradient_checkpointing,
          .may_split = config.split_batch,
          .has_batch_norm = !state.model->batch_norms().empty(),
          .use_amp = scope.autocast || scope.fp8,
          .is_on_cpu = state.device.is_cpu()};
}

BudgetKeeper::BudgetKeeper(memory::TrainState state, AcceleratorConfig config,
                           dispatch::ScopeSettings scope, bool may_offload_state)
    : state_(std::move(state)),
      config_(std::move(config)),
      scope_(std::move(scope)),
      may_offload_state_(may_offload_state),
      budget_(budget_of(config_, state_.device)),
      aim_(budget_),
      offload_(state_, {spill_dir_of(config_)}),
      static_memory_(state_.static_memory()),
      plan_(provisional_plan()) {
  if (!plan_.offload_weights) state_.model->move_to(state_.device);
  place_tensors();
}

TrainingPlan BudgetKeeper::provisional_plan() const {
  const int64_t usable = budget_ / 10 * 9;
  const int64_t with_gradients = static_memory_.weights + static_memory_.gradients;
  TrainingPlan plan{
      .grad_accum_steps = config_.grad_accum_steps,
      .offload_optimizer = may_offload_state_ && with_gradients + static_memory_.state > usable,
      .budget_bytes = budget_};
  plan.offload_weights = state_.device.is_cpu() ? with_gradients > usable : plan.offload_optimizer;
  plan.parts = memory::held_under(plan, static_memory_);
  plan.parts.gradients = plan.offload_weights ? 0 : static_memory_.gradients;
  const int64_t spare = std::max<int64_t>(budget_ - plan.peak_bytes(), 0);
  plan.kept_activation_bytes = spare / 3;
  if (plan.offload_weights)
    plan.prefetch_bytes = std::min(spare / 8, static_memory_.largest_weight);
  plan.reason = c10::str("No step has been measured against the budget of ", in_units(budget_),
                         " yet. Until then, whatever might not fit is offloaded.");
  return plan;
}

bool BudgetKeeper::needs_plan(std::span<const at::Tensor> parameters) const {
  return !is_measured_ || (awaits_state_ && has_updated_) ||
         memory::trainable_bytes(parameters) != trainable_bytes_;
}

void BudgetKeeper::place_tensors() {
  static_memory_ = state_.static_memory();
  trainable_bytes_ = memory::trainable_bytes(state_.optimizer->parameters());
  offload_.place(plan_);
  missing_state_bytes_ =
      std::max<int64_t>(static_memory_.state - memory::total_bytes(state_.state_tensors()), 0);
}

void BudgetKeeper::adopt(TrainingPlan plan) {
  const bool is_news = !is_measured_ || !plan.acts_like(plan_);
  offload_.place(plan);  // If the disk is full, the old plan stands.
  plan_ = std::move(plan);
  plan_.budget_bytes = budget_;
  is_measured_ = true;
  place_tensors();
  awaits_state_ = static_memory_.is_state_guessed && !has_updated_;
  if (is_news && config_.verbose) state_.host->print("Stoker: " + plan_.reason);
}

/// Measuring stays within the budget too, if need be with everything else offloaded. Only to name
/// the smallest budget that would do does it take more.
Planner BudgetKeeper::search(const Tree& batch, const ForwardPass& forward, int64_t budget) {
  const c10::AutoGradMode with_gradients(true);
  static_memory_ = state_.static_memory();
  const memory::PlanRequest request = plan_request_for(batch, state_, config_, scope_, budget);
  const int64_t smallest_rows = Planner::sizes_for(request).back();
  std::map<int64_t, memory::Profile> measured;
  bool has_passed_over = false;

  const auto search_with = [&](bool is_last_resort) {
    memory::ProbeTarget target = probe_target_of(state_, scope_, forward);
    target.weights = offload_.weights();
    if (target.weights) target.weights->set_prefetch_bytes(0);
    const int64_t room = is_last_resort ? memory_of(state_.device).free_bytes / 10 * 9
                                        : budget_ - state_.resident_bytes() - request.batch_bytes;
    has_passed_over = false;
    return Planner(request, static_memory_, [&](int64_t rows) -> std::optional<memory::Profile> {
      if (measured.contains(rows)) return measured[rows];
      if (is_last_resort && rows != smallest_rows) return std::nullopt;
      try {
        return measured[rows] = memory::probe(target, piece_of(batch, 0, rows),
                                              {room, is_last_resort ? room : budget_});
      } catch (const c10::OutOfMemoryError&) {
        if (is_last_resort) throw;
      }
      has_passed_over = true;
      return std::nullopt;
    });
  };

  Planner planner = search_with(false);
  if (!planner.cheapest() && has_passed_over && !offload_.weights()) {
    offload_.place({.offload_optimizer = true, .offload_weights = true});
    planner = search_with(false);
  }
  return planner.cheapest() || measured.contains(smallest_rows) ? planner : search_with(true);
}

Planner BudgetKeeper::search_within_aim(const Tree& batch, const ForwardPass& forward) {
  Planner planner = search(batch, forward, aim_);
  // The shortage that lowered the aim may be over.
  return planner.cheapest() || std::exchange(aim_, budget_) == budget_
             ? planner
             : search(batch, forward, budget_);
}

void BudgetKeeper::plan_for(const Tree& batch, const ForwardPass& forward) {
  try {
    const Planner planner = search_within_aim(batch, forward);
    TORCH_CHECK_VALUE(planner.cheapest(), planner.refusal());
    adopt(*planner.cheapest());
  } catch (...) {
    place_tensors();
    throw;
  }
}

void BudgetKeeper::recover(const Tree& batch, const ForwardPass& forward, int failures,
                           const std::string& cause) {
  TORCH_CHECK_WITH(OutOfMemoryError, failures <= kMostFailures, cause);
  memory::release_cached_memory(state_.device);
  // A second failure shows that the measurement is off, or that something else takes the memory.
  const int64_t aim = std::min(aim_, plan_.peak_bytes()) / 5 * 4;
  try {
    const Planner planner =
        failures > 1 ? search(batch, forward, aim) : search_within_aim(batch, forward);
    const std::optional<TrainingPlan>& next =
        planner.cheapest() ? planner.cheapest() : planner.smallest();
    if (!next || (!planner.cheapest() && (failures == 1 || next->acts_like(plan_)))) {
      C10_THROW_ERROR(
          OutOfMemoryError,
          failures > 1 ? cause : "out of memory on this batch, since " + planner.refusal());
    }
    adopt(*next);
    if (planner.cheapest() && failures > 1) aim_ = aim;
  } catch (...) {
    place_tensors();
    throw;
  }
  ++recoveries_;
}

memory::Limit BudgetKeeper::limit(std::span<const at::Tensor> parameters,
                                  int64_t other_bytes) const {
  const int64_t held = memory::held_under(plan_, static_memory_).total() +
                       memory::resident_bytes(memory::gradients_of(parameters), state_.device);
  return {budget_ - held - other_bytes, budget_};
}

allocator::Spill* BudgetKeeper::prepare_update() {
  offload_.end_pass();
  const bool is_on_disk = plan_.offload_optimizer && state_.device.is_cpu();
  allocator::Spill* const spill = is_on_disk ? &offload_.store()->spill() : nullptr;
  // A disk that is too full must be found before any weight has moved.
  if (spill) spill->allocate(static_memory_.update_scratch + missing_state_bytes_);
  missing_state_bytes_ = 0;
  has_updated_ = true;
  return spill;
}

allocator::Spill* BudgetKeeper::spill_for_copies() {
  // Loading holds two copies: the checkpoint, and the state to go back to.
  const int64_t copies =
      2 * (static_memory_.weights + static_memory_.state + static_memory_.gradients);
  if (state_.device.is_cpu() ? plan_.peak_bytes() + copies <= budget_
                             : copies <= memory_of(at::kCPU).free_bytes) {
    return nullptr;
  }
  return &offload_.store()->spill();
}

State BudgetKeeper::state_dict() const {
  return State::Dict{{"plan", is_measured_ ? plan_.state_dict() : State()},
                     {"aim_bytes", aim_},
                     {"awaits_state", awaits_state_},
                     {"has_updated", has_updated_}};
}

void BudgetKeeper::load_state_dict(const State& saved) {
  TrainingPlan plan;
  if (!saved["plan"].is_none()) plan.load_state_dict(saved["plan"]);
  const bool serves = plan.budget_bytes == budget_ && (config_.split_batch || !plan.splits_batch) &&
                      (state_.device.is_cpu() || plan.offload_weights == plan.offload_optimizer);
  aim_ = serves ? std::min(budget_, saved["aim_bytes"].count()) : budget_;
  awaits_state_ = saved["awaits_state"].flag();
  has_updated_ = saved["has_updated"].flag();
  is_measured_ = serves;
  plan_ = serves ? std::move(plan) : provisional_plan();
}

std::string describe_recoveries(int64_t count) {
  if (count == 0) return "";
  return c10::str(" Recovered from running out of memory ",
                  count == 1 ? "once" : c10::str(count, " times"), ".");
}

}  // namespace stoker::engine
