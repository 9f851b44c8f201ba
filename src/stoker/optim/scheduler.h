#pragma once

#include <concepts>
#include <memory>

namespace torch::optim {
class LRScheduler;
}

namespace stoker {

class Optimizer;

/// The user's learning-rate schedule as the engine sees it.
class Scheduler {
 public:
  virtual ~Scheduler() = default;

  virtual void step() = 0;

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

  explicit operator bool() const { return scheduler_ != nullptr; }
  Scheduler* operator->() const { return scheduler_.get(); }

 private:
  std::shared_ptr<Scheduler> scheduler_;
};

}  // namespace stoker
