#pragma once

#include <concepts>
#include <functional>
#include <memory>
#include <optional>

#include "stoker/core/state.h"

namespace torch::optim {
class LRScheduler;
class ReduceLROnPlateauScheduler;
}  // namespace torch::optim

namespace stoker {

class Optimizer;

/// The user's learning-rate schedule as the engine sees it.
class Scheduler {
 public:
  virtual ~Scheduler() = default;

  virtual std::string name() const = 0;

  /// One that follows a metric gets `step_on` from a Trainer, and any other gets `step`.
  virtual bool follows_metric() const { return false; }
  virtual void step() {}
  virtual void step_on(double /*value*/) {}

  /// For one that follows a metric: "min" or "max", whichever it takes for better.
  virtual std::optional<std::string> mode() const { return std::nullopt; }

  /// Whether its class is usually stepped once an epoch, as StepLR is.
  virtual bool usually_counts_epochs() const { return false; }

  /// Steps, and returns what takes that back, for an update that a GPU may yet skip.
  virtual std::function<void()> step_for_now(Optimizer& /*optimizer*/) { return nullptr; }

  /// Whether it has `step_for_now`. If not, each update waits for the GPU.
  virtual bool can_step_for_now() const { return false; }

  virtual State state_dict() const = 0;
  virtual void load_state_dict(const State& state) = 0;

  /// Sets the rates that belong to its present step, if it can tell them without the earlier ones.
  /// Called when a run resumes under a changed schedule.
  virtual void refresh_rates() {}

  /// Takes back any steps that the user made by hand since the last `step`, where those cannot be
  /// ignored as they happen. Called before the learning rate is read.
  virtual void undo_manual_steps(Optimizer& /*optimizer*/) {}
};

/// Takes a LibTorch scheduler, which must outlive whatever it is handed to, an adapter, or nothing.
class SchedulerRef {
 public:
  SchedulerRef() = default;
  template <std::derived_from<Scheduler> Adapter>
  SchedulerRef(std::shared_ptr<Adapter> scheduler) : scheduler_(std::move(scheduler)) {}
  SchedulerRef(torch::optim::LRScheduler& scheduler);
  SchedulerRef(torch::optim::ReduceLROnPlateauScheduler& scheduler);

  explicit operator bool() const { return scheduler_ != nullptr; }
  Scheduler* operator->() const { return scheduler_.get(); }

 private:
  std::shared_ptr<Scheduler> scheduler_;
};

}  // namespace stoker
