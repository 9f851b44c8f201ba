#include "stoker/engine/loop_budget.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "stoker/hardware/device.h"
#include "stoker/memory/plan/budget.h"

namespace stoker::engine {
namespace {

/// A batch is measured if it is so much larger than the one that was. A smaller excess goes to the
/// disk, which is cheaper than measuring at every step of a curriculum.
constexpr double kGrowthToMeasure = 1.1;

/// A new run is refused if even its smallest plan is so many times the budget. Short of that, what
/// is left over is usually one large buffer, which the disk can hold.
constexpr int64_t kMostOverflow = 3;

}  // namespace

/// Either measured, or run by the plan.
struct LoopBudget::Pass {
  int64_t batch_bytes;
  memory::Limit limit;
  std::unique_ptr<memory::LiveProbe> probe;
  std::unique_ptr<memory::PlannedHooks> hooks;
  std::unique_ptr<memory::Gauge> gauge;
};

LoopBudget::LoopBudget(AcceleratorConfig config)
    : config_(std::move(config)), spill_(&allocator::Spill::in(config_.spill_dir)) {
  memory::check_budget("memory_budget", config_.memory_budget);
}

LoopBudget::~LoopBudget() = default;

BudgetKeeper& LoopBudget::keeper() const {
  TORCH_INTERNAL_ASSERT(keeper_, "a pass has begun before its model was named");
  return *keeper_;
}

memory::Limit LoopBudget::limit(int64_t batch_bytes) const {
  memory::Limit limit{budget_ - entered_->weight_bytes, budget_};
  if (keeper_) {
    limit = keeper_->limit(keeper_->train_state().optimizer->parameters(),
                           loop_.other_bytes + batch_bytes);
  }
  limit.overflow = spill_;
  return limit;
}

void LoopBudget::limit_between_passes() {
  if (device_.is_cpu()) between_passes_.emplace(device_, limit(0));
  unmapping_.emplace();
}

/// Tensors that are being put in their places must not overflow.
void LoopBudget::lift_limit() {
  between_passes_.reset();
  unmapping_.reset();
}

void LoopBudget::enter(at::Device device, int64_t weight_bytes) {
  leave();
  device_ = choose_device(device);
  memory::prepare_to_count(device_);
  budget_ = memory::budget_bytes("memory_budget", config_.memory_budget, device_).value_or(0);
  entered_ = std::make_unique<Entered>();
  entered_->weight_bytes = weight_bytes;
  limit_between_passes();
}

void LoopBudget::leave() {
  abandon_pass();
  lift_limit();
  entered_.reset();
}

void LoopBudget::train(memory::TrainState state, Loop loop) {
  abandon_pass();
  lift_limit();
  const auto limit_again = c10::make_scope_exit([&] { limit_between_passes(); });
  keeper_.reset();
  measured_.reset();
  // torch's own step makes copies of 16-bit weights on a GPU, all at once.
  const auto is_narrow = [](const at::Tensor& weight) { return is_half(weight); };
  if (!device_.is_cpu() && std::ranges::any_of(state.optimizer->parameters(), is_narrow))
    state.fuses_update = false;
  keeper_ = std::make_unique<BudgetKeeper>(std::move(state), config_, dispatch::ScopeSettings(),
                                           /*may_offload_state=*/device_.is_cpu());
  loop_ = loop;
  state_entries_ = -1;
}

bool LoopBudget::must_measure(int64_t batch_bytes) const {
  return !measured_ || batch_bytes > kGrowthToMeasure * measured_->batch_bytes ||
         measured_->trainable_bytes !=
             memory::trainable_bytes(keeper().train_state().optimizer->parameters());
}

void LoopBudget::begin_pass(int64_t batch_bytes, int64_t state_entries) try {
  abandon_pass();
  lift_limit();
  // Spill files are parted from a loader's new workers now, and not during an all-reduce.
  const allocator::UnmapGuard while_placing;
  const bool measures = must_measure(batch_bytes);
  const bool has_new_state = std::exchange(state_entries_, state_entries) != state_entries;
  if (measures) {
    keeper().place_tensors();
  } else if (has_new_state) {
    plan(/*may_refuse=*/false);
  }

  auto pass = std::make_unique<Pass>(batch_bytes, limit(batch_bytes));
  if (measures) {
    pass->probe = std::make_unique<memory::LiveProbe>(keeper().train_state(), keeper().offload(),
                                                      pass->limit);
  } else {
    pass->hooks = keeper().offload().begin_pass(keeper().plan().recomputed_blocks);
    pass->gauge = std::make_unique<memory::Gauge>(device_, pass->limit);
  }
  pass_ = std::move(pass);
} catch (...) {
  limit_between_passes();
  throw;
}

void LoopBudget::end_forward() {
  if (!pass_) return;
  pass_->probe ? pass_->probe->end_forward() : pass_->hooks->make_room();
}

void LoopBudget::end_pass() {
  if (!pass_) return;
  const auto limit_again = c10::make_scope_exit([&] { limit_between_passes(); });
  std::unique_ptr<Pass> pass = std::move(pass_);
  keeper().offload().end_pass();
  if (pass->probe) {
    const bool is_first = !measured_;
    measured_ = std::make_unique<Measured>(
        pass->probe->finish(), pass->batch_bytes,
        memory::trainable_bytes(keeper().train_state().optimizer->parameters()));
    pass.reset();
    aim_ = budget_;
    return plan(is_first && !loop_.is_resumed);
  }

  const int64_t excess = pass->gauge->take_peak() - pass->limit.room_bytes;
  pass.reset();
  if (excess <= 0 || !has_room_to_tighten_) return;
  ++overflows_;
  aim_ = std::min(aim_, keeper().plan().peak_bytes()) - excess;
  plan(/*may_refuse=*/false);
}

void LoopBudget::abandon_pass() {
  if (!std::exchange(pass_, nullptr)) return;
  keeper().offload().end_pass();
  limit_between_passes();
}

void LoopBudget::plan(bool may_refuse) {
  const memory::PlanRequest request{.rows = measured_->profile.rows,
                                    .batch_bytes = measured_->batch_bytes + loop_.other_bytes,
                                    .grad_accum_steps = loop_.accumulates ? 2 : 1,
                                    .budget_bytes = std::max<int64_t>(aim_, 1),
                                    .is_on_cpu = device_.is_cpu(),
                                    .may_offload_state = device_.is_cpu()};
  const memory::Planner planner(request, keeper().train_state().static_memory(),
                                [&](int64_t /*rows*/) { return measured_->profile; });
  has_room_to_tighten_ = planner.cheapest().has_value();
  if (const std::optional<TrainingPlan>& cheapest = planner.cheapest())
    return keeper().adopt(*cheapest);

  TrainingPlan smallest = planner.smallest().value_or(keeper().plan());
  if (may_refuse && smallest.peak_bytes() > (device_.is_cpu() ? kMostOverflow : 1) * budget_) {
    measured_.reset();
    C10_THROW_ERROR(ValueError, planner.shortfall() +
                                    ". To lower that, use a smaller batch with gradient "
                                    "accumulation, or shorter or smaller inputs");
  }
  smallest.reason =
      c10::str("No plan fits the budget of ", memory::in_units(budget_), ". The smallest needs ",
               memory::in_units(smallest.peak_bytes()),
               device_.is_cpu() ? ", so some tensors are made on the disk, which is slow."
                                : ", and is used.");
  keeper().adopt(std::move(smallest));
}

std::string LoopBudget::describe() const {
  if (!keeper_) return to_text(config_.memory_budget) + "; nothing has been trained yet";
  return keeper_->plan().reason + describe_recoveries(overflows_);
}

}  // namespace stoker::engine
