// How an Accelerator keeps to a memory budget.

#include <c10/core/GradMode.h>

#include <limits>

#include "stoker/distributed/parallel.h"
#include "stoker/engine/accelerator.h"
#include "stoker/engine/budgeted_step.h"
#include "stoker/engine/pass_settings.h"
#include "stoker/profile/stopwatch.h"

namespace stoker {

void Accelerator::place_model() {
  if (config_.memory_budget == OptionValue()) return model_->move_to(device_);
  if (attachments_.ema) attachments_.ema->averages().stop_sharing();
  keeper_ = std::make_shared<BudgetKeeper>(subject(), config_, *scope_settings_);
}

memory::TrainState Accelerator::subject() const {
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
  const Window::InPlace in_place(*window_);
  const auto on_gpu = apply_gpu_settings(config_, device_);
  keeper_->plan_for(prepare(batch),
                    [&](const Tree& piece) { return outcome_of(forward, piece, precision_); });
  return keeper_->plan();
}

const TrainingPlan* Accelerator::plan() const { return keeper_ ? &keeper_->plan() : nullptr; }

Accelerator::Scope::Scope(Accelerator& accelerator)
    : lap_(std::make_shared<profile::Lap>(*accelerator.stopwatch_, c10::GradMode::is_enabled()
                                                                       ? profile::Phase::forward
                                                                       : profile::Phase::evaluate)),
      on_gpu_(apply_gpu_settings(accelerator.config_, accelerator.device_)),
      scope_(accelerator.scope_settings_),
      budget_(accelerator.keeper_ ? accelerator.keeper_->enter_scope() : nullptr),
      mesh_(accelerator.parallel() ? accelerator.parallel_->enter_forward() : nullptr) {
  if (c10::GradMode::is_enabled() && !accelerator.has_open_window()) accelerator.buffers_.take();
}

Tree Accelerator::evaluate(const Tree& batch, const Forward& forward) {
  const c10::NoGradGuard no_grad;
  const Scope tuned(*this);
  return evaluate_whole(prepare(batch), forward);
}

Tree Accelerator::evaluate_whole(const Tree& batch, const Forward& forward) {
  if (!keeper_) return forward(batch);
  std::optional<Tree> output = keeper_->try_to_evaluate(batch, forward);
  return output ? *std::move(output) : keeper_->evaluate_offloaded(batch, forward);
}

void Accelerator::evaluate_in_pieces(
    const Tree& batch, const Forward& forward,
    c10::function_ref<void(const Tree& piece, const Tree& output)> use) {
  if (!keeper_ || !config_.split_batch || rows_of(batch) < 2) {
    return use(batch, evaluate_whole(batch, forward));
  }
  int64_t size = plan()->splits_batch ? plan()->batch_size : rows_of(batch);
  for (int64_t first = 0; first < rows_of(batch);) {
    const Tree piece = piece_of(batch, first, size);
    const int64_t rows = rows_of(piece);
    const std::optional<Tree> output =
        rows > 1 ? keeper_->try_to_evaluate(piece, forward) : evaluate_whole(piece, forward);
    if (output) {
      use(piece, *output);
      first += rows;
    } else {
      size = (rows + 1) / 2;
    }
  }
}

void Accelerator::close_windows_by_hand() {
  config_.grad_accum_steps = std::numeric_limits<int64_t>::max();
}

allocator::SpillGuard Accelerator::copies_within_budget() const {
  return allocator::SpillGuard(keeper_ ? keeper_->spill_for_copies() : nullptr);
}

allocator::SpillGuard Accelerator::room_for_loading() const {
  if (!parallel_ || parallel_->placement().splits().empty()) return copies_within_budget();
  return allocator::SpillGuard(&allocator::Spill::in(config_.spill_dir));
}

}  // namespace stoker
