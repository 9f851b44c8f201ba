#include "stoker/trainer/stop_controller.h"

namespace stoker::trainer {

void StopController::poll() {
  if (is_alone()) {
    is_asked_ = run_.is_asked_to_stop;
  } else if (!run_.engine.accumulator.is_open()) {
    constexpr double kAsked = 0.5;  // Below any signal's number.
    const double own = std::max<double>(StopSignals::noted(), run_.is_asked_to_stop ? kAsked : 0);
    const double reason = run_.engine.strategy->all_reduce_max("the Trainer's next batch", own);
    is_asked_ = reason == kAsked;
    agreed_signal_ = static_cast<int>(reason);
  }
}

bool StopController::should_stop() const {
  engine::UpdateTracker& tracker = run_.engine.tracker;
  const std::optional<int64_t>& max_updates = options_.config.max_updates;
  return is_asked_ || run_.best.has_stopped_early() ||
         (options_.epochs && run_.progress.epoch >= *options_.epochs) ||
         // The first test spares a wait for the GPU.
         (max_updates && tracker.updates_at_most() >= *max_updates &&
          tracker.counts().updates >= *max_updates);
}

bool StopController::is_past_limit() const {
  const std::optional<int64_t>& max_updates = options_.config.max_updates;
  return (options_.epochs && run_.current_epoch() > *options_.epochs) ||
         (max_updates && run_.updates() > *max_updates);
}

void StopController::throw_if_signalled() const {
  if (agreed_signal_ != 0) StopSignals::note(agreed_signal_);
  if (are_all_stopping()) StopSignals::throw_if_noted();
}

}  // namespace stoker::trainer
