// How an Accelerator keeps to a memory budget.

#include <c10/core/GradMode.h>

#include "stoker/distributed/parallel.h"
#include "stoker/train/accelerator.h"
#include "stoker/train/budgeted_step.h"
#include "stoker/train/setting.h"

namespace stoker {

void Accelerator::place_model() {
  if (config_.memory_budget == OptionValue()) return model_->move_to(device_);
  keeper_ = std::make_shared<BudgetKeeper>(subject(), config_, *scope_settings_);
}

memory::Subject Accelerator::subject() const {
  return {model_,  optimizer_,        attachments_.ema,
          device_, attachments_.host, config_.fused_optimizer};
}

Outcome Accelerator::run_within_budget(const Tree& batch, const Forward& forward) {
  part_streams();
  BudgetedStep step(
      *keeper_, *window_, scope_settings_,
      [&](const Tree& piece) { return outcome_of(forward, piece, precision_); },
      [&](const Loss& loss) { differentiate(loss, /*retain_graph=*/false); });
  return step.run(batch);
}

const TrainingPlan& Accelerator::plan_for(const Tree& batch, const Forward& forward) {
  TORCH_CHECK_VALUE(keeper_,
                    "this Accelerator has no memory_budget to plan for; set one, or call "
                    "stoker's plan() to see what a step needs");
  const Window::Turn turn(*window_);
  const auto on_gpu = apply_gpu_settings(config_, device_);
  keeper_->plan_for(prepare(batch),
                    [&](const Tree& piece) { return outcome_of(forward, piece, precision_); });
  return keeper_->plan();
}

const TrainingPlan* Accelerator::plan() const { return keeper_ ? &keeper_->plan() : nullptr; }

Accelerator::Scope::Scope(Accelerator& accelerator)
    : on_gpu_(apply_gpu_settings(accelerator.config_, accelerator.device_)),
      scope_(accelerator.scope_settings_),
      budget_(accelerator.keeper_ ? accelerator.keeper_->enter_scope() : nullptr),
      mesh_(accelerator.parallel() ? accelerator.parallel_->enter_forward() : nullptr) {
  if (c10::GradMode::is_enabled() && !accelerator.has_open_window()) accelerator.buffers_.take();
}

std::vector<Tree> Accelerator::pieces_of(const Tree& batch) const {
  if (!plan() || !plan()->splits_batch || rows_of(batch) == 0) return {batch};
  std::vector<Tree> pieces;
  for (int64_t first = 0; first < rows_of(batch); first += plan()->batch_size) {
    pieces.push_back(piece_of(batch, first, plan()->batch_size));
  }
  return pieces;
}

runtime::Diversion Accelerator::copies_within_budget() const {
  return runtime::Diversion(keeper_ ? keeper_->spill_for_copies() : nullptr);
}

runtime::Diversion Accelerator::room_for_loading() const {
  if (!parallel_ || parallel_->placement().splits().empty()) return copies_within_budget();
  return runtime::Diversion(&runtime::Spill::in(config_.spill_dir));
}

}  // namespace stoker
