#include "stoker/engine/updater.h"

#include "stoker/core/span.h"
#include "stoker/dispatch/shared_casts.h"

namespace stoker::engine {

Updater::Updater(const Context& context, distributed::Strategy& strategy, UpdateTracker& tracker,
                 StepExecutor& executor, GradAccumulator& accumulator,
                 std::function<std::string()> summary)
    : context_(context),
      strategy_(strategy),
      tracker_(tracker),
      executor_(executor),
      accumulator_(accumulator),
      scheduler_(context.attachments.scheduler),
      summary_(std::move(summary)) {
  if (EMA* const ema = context.attachments.ema) drives_ema_ = ema->take_over();
  strategy.set_update([this] { close_window(); });
}

void Updater::update_if_full() {
  if (!accumulator_.is_open()) return;
  if (!accumulator_.is_full()) return accumulator_.hold_gradients();
  accumulator_.set_ends_epoch(false);
  request_update();
}

void Updater::flush() {
  if (accumulator_.is_open()) request_update();
  strategy_.barrier("flush(), or the end of a pass over the loader");
  tracker_.synchronize();
}

void Updater::end_epoch() {
  flush();
  step_scheduler("epoch");
}

/// The strategy calls `close_window`: here, and on every rank that is waiting in a collective.
void Updater::request_update() {
  const profile::Lap lap =
      context_.time(strategy_.world_size() > 1 ? profile::Phase::reduce : profile::Phase::update);
  strategy_.request_update();
}

void Updater::close_window() try {
  const auto with_shards = strategy_.use_shards();
  Window& window = accumulator_.window();
  const Window::InPlace in_place(window);
  context_.host().without_interrupts([&] {
    // This rank is about to get another's buffers.
    if (strategy_.world_size() > 1) accumulator_.buffers().take_if_none();
    const std::optional<double> scale =
        strategy_.all_reduce_gradients({window.parameters(), window.total_count(),
                                        window.gradient_scale(), accumulator_.is_open()});
    if (scale) apply(*scale);
    accumulator_.close();
  });
  executor_.after_update();
} catch (...) {
  accumulator_.discard();
  throw;
}

void Updater::apply(double gradient_scale) {
  const Span in_trace(phase::kUpdate);
  const profile::Lap lap = context_.time(profile::Phase::update);
  const auto on_gpu = context_.on_gpu();
  const dispatch::Autocast off(context_.device.type(), std::nullopt);
  Optimizer& optimizer = *context_.optimizer;
  tracker_.synchronize();
  dispatch::forget_shared_casts();
  if (scheduler_) scheduler_->undo_manual_steps(optimizer);
  optim::UpdateSettings settings{.gradient_scale = gradient_scale / tracker_.scale_of_loss(),
                                 .max_grad_norm = clip_norm_for(context_.config, optimizer),
                                 .fused = context_.config.fused_optimizer,
                                 .ema = context_.attachments.ema};
  settings.norm = strategy_.global_norm();
  if (try_to_queue(settings)) return;

  optim::UpdateResult result;
  executor_.optimizer_step(
      [&] { result = optim::update(optimizer, accumulator_.window().parameters(), settings); });
  if (result.not_finite.defined()) accumulator_.undo_non_finite();
  accumulator_.buffers().drop();
  if (!tracker_.record(result)) return;
  warn_about(result);
  const bool is_first = std::exchange(method_, std::move(result.method)).empty();
  step_scheduler("update");
  if (is_first && context_.config.verbose) context_.host().print(summary_());
}

/// Leaves the update to a GPU, and does not wait for it. The first never is queued, since it has
/// warnings and a summary to give.
bool Updater::try_to_queue(const optim::UpdateSettings& settings) {
  if (context_.device.is_cpu() || has_budget(context_.config) || method_.empty() ||
      accumulator_.has_other_leaves()) {
    return false;
  }
  const bool has_schedule = steps_scheduler("update");
  if (has_schedule && !scheduler_->can_step_tentatively()) return false;
  auto queued = optim::QueuedUpdate::start(context_.optimizer, settings);
  if (!queued) return false;
  method_ = "fused";
  BufferSnapshot& buffers = accumulator_.buffers();
  if (!buffers.is_empty()) buffers.restore_unless(queued->is_made());
  tracker_.set_pending(std::move(queued));
  if (has_schedule) tracker_.if_skipped(scheduler_->step_tentatively(*context_.optimizer));
  return true;
}

void Updater::warn_about(const optim::UpdateResult& result) const {
  if (result.gradients == 0) {
    TORCH_WARN(
        "Stoker updated nothing: the loss gave no gradient to any of the optimizer's "
        "parameters. If the model's parameters were replaced, build the optimizer and the "
        "Accelerator again.");
  }
  if (!method_.empty()) return;
  if (accumulator_.is_open() && context_.config.gradient_checkpointing &&
      !context_.compilation.is_on && *context_.scope->recomputed_blocks == 0) {
    TORCH_WARN(
        "gradient_checkpointing recomputed nothing. The forward pass must call the model's blocks "
        "within the Accelerator's scope, and a C++ model must mark them with stoker::block.");
  }
  if (result.rounds_to_nearest) {
    TORCH_WARN(context_.optimizer->name(), " steps 16-bit weights ", result.method,
               ", which rounds small changes away. Keep the weights in fp32 and set dtype='bf16', "
               "or use an optimizer that Stoker fuses.");
  }
}

void Updater::check_step_by_hand() const {
  const bool has_duties = (scheduler_ && !scheduler_->follows_metric()) ||
                          context_.attachments.ema || strategy_.world_size() > 1;
  if (accumulator_.is_open() || (has_duties && tracker_.attempts() == 0)) {
    LoopChecker::refuse_step_by_hand();
  }
}

bool Updater::steps_scheduler(std::string_view interval) const {
  return scheduler_ && !is_scheduler_held_ && !scheduler_->follows_metric() &&
         context_.config.scheduler_interval.value_or("update") == interval;
}

void Updater::step_scheduler(std::string_view interval) const {
  if (!steps_scheduler(interval)) return;
  scheduler_->undo_manual_steps(*context_.optimizer);
  scheduler_->step();
}

void Updater::step_scheduler_on(double value) const {
  if (scheduler_ && !is_scheduler_held_ && scheduler_->follows_metric()) scheduler_->step_on(value);
}

}  // namespace stoker::engine
