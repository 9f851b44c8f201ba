#pragma once

#include "stoker/engine/step_executor.h"
#include "stoker/optim/update.h"

namespace stoker::engine {

/// Turns a window's gradients into an update: all-reduce, unscale, clip, the optimizer's step, the
/// EMA and the scheduler. Those move together or not at all.
class Updater {
 public:
  /// `summary` gives the line that is printed after the first update.
  Updater(const Context& context, distributed::Strategy& strategy, UpdateTracker& tracker,
          StepExecutor& executor, GradAccumulator& accumulator,
          std::function<std::string()> summary);
  Updater(const Updater&) = delete;
  Updater& operator=(const Updater&) = delete;

  void update_if_full();

  /// Updates on whatever the window holds, and waits for the other ranks.
  void flush();

  /// Flushes, and steps a scheduler whose interval is the epoch.
  void end_epoch();

  /// Steps a scheduler that follows a metric.
  void step_scheduler_on(double value) const;

  /// While it is held, the scheduler is not stepped.
  void hold_scheduler(bool held) { is_scheduler_held_ = held; }

  /// For a host that sees the user call the optimizer's `step`. Throws if that would go wrong.
  void check_step_by_hand() const;

  /// How the optimizer was last stepped. Empty until this process has made an update.
  const std::string& method() const { return method_; }

 private:
  void request_update();
  void close_window();
  void apply(double gradient_scale);
  bool try_to_queue(const optim::UpdateSettings& settings);
  void warn_about(const optim::UpdateResult& result) const;
  bool steps_scheduler(std::string_view interval) const;
  void step_scheduler(std::string_view interval) const;

  const Context& context_;
  distributed::Strategy& strategy_;
  UpdateTracker& tracker_;
  StepExecutor& executor_;
  GradAccumulator& accumulator_;
  const SchedulerRef& scheduler_;
  std::function<std::string()> summary_;
  TakeoverGuard drives_ema_;
  bool is_scheduler_held_ = false;
  std::string method_;
};

}  // namespace stoker::engine
