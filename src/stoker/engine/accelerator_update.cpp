// How an Accelerator closes a window: the update, and what follows from it.

#include "stoker/core/span.h"
#include "stoker/distributed/parallel.h"
#include "stoker/engine/accelerator.h"
#include "stoker/engine/budget_keeper.h"
#include "stoker/engine/loop_checker.h"
#include "stoker/engine/other_gradients.h"
#include "stoker/engine/pass_settings.h"
#include "stoker/engine/update_tracker.h"
#include "stoker/engine/window.h"
#include "stoker/profile/stopwatch.h"

namespace stoker {

int64_t Accelerator::updates() const { return tracker_->counts().updates; }
int64_t Accelerator::skipped() const { return tracker_->counts().skipped; }
std::optional<double> Accelerator::grad_norm() const { return tracker_->counts().grad_norm; }
DynamicLossScale* Accelerator::loss_scale() { return tracker_->loss_scale(); }

double Accelerator::loss_factor() {
  const DynamicLossScale* scale = loss_scale();
  return scale ? scale->loss_scale() : 1;
}

void Accelerator::update() {
  discarding_window_on_error([&] {
    if (const auto weight = checker_->before_update(*optimizer_, *window_)) take_gradients(*weight);
    update_if_full();
  });
}

void Accelerator::update_if_full() {
  if (window_->micro_batches() == 0) return;
  const bool ends_pass = std::exchange(is_on_last_batch_, false);
  if (ends_pass || window_->micro_batches() >= config_.grad_accum_steps) return request_update();
  if (!device_.is_cpu() && !keeper_) window_->own_gradients();
  window_->hold_gradients();
}

void Accelerator::flush() {
  if (has_open_window()) request_update();
  barrier("flush(), or the end of a pass over the loader");
  tracker_->synchronize();
}

bool Accelerator::has_open_window() const { return window_->micro_batches() > 0; }

void Accelerator::request_update() {
  const profile::Lap lap(*stopwatch_, parallel_ ? profile::Phase::reduce : profile::Phase::update);
  parallel() ? parallel_->request_update() : close_window();
}

void Accelerator::close_window() {
  discarding_window_on_error([&] {
    const std::shared_ptr<void> with_shards = parallel_ ? parallel_->pause() : nullptr;
    const Window::InPlace in_place(*window_);
    // Weights, optimizer state, EMA and schedule move together or not at all.
    attachments_.host->without_interrupts([&] {
      if (parallel_) buffers_.take_if_none();  // It is about to get another rank's.
      const double scale = parallel_
                               ? parallel_->sum_window(window_->parameters(),
                                                       window_->total_count(), has_open_window())
                               : window_->gradient_scale();
      // A private optimizer adds its noise even to an empty batch.
      if (scale > 0 || (!parallel_ && optimizer_->holds_gradients()))
        apply_window(scale > 0 ? scale : 1);
      buffers_.drop();
      checker_->close_window();
      window_->close();
    });
    if (keeper_) keeper_->after_update();
  });
}

void Accelerator::discard() {
  checker_->close_window();
  if (parallel_) parallel_->drop_window();
  window_->close();
  buffers_.restore();
}

void Accelerator::end_epoch() {
  flush();
  step_scheduler("epoch");
}

bool Accelerator::steps_scheduler(std::string_view interval) const {
  const SchedulerRef& scheduler = attachments_.scheduler;
  return scheduler && !is_scheduler_held_ && !scheduler->follows_metric() &&
         config_.scheduler_interval.value_or("update") == interval;
}

void Accelerator::step_scheduler(std::string_view interval) const {
  if (!steps_scheduler(interval)) return;
  attachments_.scheduler->undo_manual_steps(*optimizer_);
  attachments_.scheduler->step();
}

void Accelerator::step_scheduler_on(double value) const {
  const SchedulerRef& scheduler = attachments_.scheduler;
  if (scheduler && !is_scheduler_held_ && scheduler->follows_metric()) scheduler->step_on(value);
}

void Accelerator::apply_window(double gradient_scale) {
  const Span in_trace(phase::kUpdate);
  const profile::Lap lap(*stopwatch_, profile::Phase::update);
  const auto on_gpu = apply_gpu_settings(config_, device_);
  const dispatch::Autocast off(device_.type(), std::nullopt);
  tracker_->synchronize();
  if (const SchedulerRef& scheduler = attachments_.scheduler)
    scheduler->undo_manual_steps(*optimizer_);
  optim::UpdateSettings settings{.gradient_scale = gradient_scale / loss_factor(),
                                 .max_grad_norm = config_.clipping_for(*optimizer_),
                                 .fused = config_.fused_optimizer,
                                 .ema = attachments_.ema};
  if (parallel_ && !parallel_->placement().splits().empty()) {
    settings.norm = [&](auto parameters) { return parallel_->norm(parameters); };
  }
  if (queue_update(settings)) return;

  std::shared_ptr<void> within_budget = keeper_ ? keeper_->enter_update() : nullptr;
  optim::UpdateResult result = optim::update(*optimizer_, window_->parameters(), settings);
  within_budget.reset();
  if (result.not_finite.defined()) {
    buffers_.restore();
    clear_non_finite_gradients(*model_, other_leaves_);
  }
  buffers_.drop();
  if (!tracker_->record(result)) return;
  warn_about(result);
  const bool is_first = std::exchange(update_method_, std::move(result.method)).empty();
  step_scheduler("update");
  if (is_first && config_.verbose) attachments_.host->print(report().summary());
}

/// The first update never is queued, since it has warnings and a report to give.
bool Accelerator::queue_update(const optim::UpdateSettings& settings) {
  if (device_.is_cpu() || keeper_ || update_method_.empty() || !other_leaves_.empty()) return false;
  const bool has_schedule = steps_scheduler("update");
  if (has_schedule && !attachments_.scheduler->can_step_tentatively()) return false;
  std::unique_ptr<optim::QueuedUpdate> queued = optim::QueuedUpdate::start(optimizer_, settings);
  if (!queued) return false;
  update_method_ = "fused";
  if (!buffers_.is_empty()) buffers_.restore_unless(queued->is_made());
  tracker_->set_pending(std::move(queued));
  if (has_schedule) tracker_->if_skipped(attachments_.scheduler->step_for_now(*optimizer_));
  return true;
}

void Accelerator::warn_about(const optim::UpdateResult& result) const {
  if (result.gradients == 0) {
    TORCH_WARN(
        "Stoker updated nothing: the loss gave no gradient to any of the optimizer's "
        "parameters. If the model's parameters were replaced, build the optimizer and the "
        "Accelerator again.");
  }
  if (!update_method_.empty()) return;
  if (has_open_window() && config_.gradient_checkpointing && !compilation_.is_on &&
      *scope_settings_->recomputed_blocks == 0) {
    TORCH_WARN(
        "gradient_checkpointing recomputed nothing. The forward pass must call the model's blocks "
        "within the Accelerator's scope, and a C++ model must mark them with stoker::block.");
  }
  if (result.rounds_to_nearest) {
    TORCH_WARN(optimizer_->name(), " steps 16-bit weights ", result.method,
               ", which rounds small changes away. Keep the weights in fp32 and set dtype='bf16', "
               "or use an optimizer that Stoker fuses.");
  }
}

}  // namespace stoker
