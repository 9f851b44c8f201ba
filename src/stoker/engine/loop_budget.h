#pragma once

#include "stoker/engine/budget_keeper.h"
#include "stoker/runtime/table_gradients.h"

namespace stoker::engine {

/// Holds another library's training loop to a `memory_budget`.
///
/// Such a loop's passes log, call hooks and talk to other ranks, so none of them is run twice. The
/// plan is made from a real pass. A tensor that would pass the budget is made on the disk, and the
/// plan is then tightened. No bit of the results depends on either.
///
/// A GPU has nowhere to overflow to, so there a pass takes what it needs before the plan is
/// tightened. The loop steps the weights where they are, so they and their state stay on the GPU.
class LoopBudget {
 public:
  /// What the loop does beside its passes.
  struct Loop {
    int64_t other_bytes = 0;   ///< That it holds throughout, such as an all-reduce's buckets.
    bool accumulates = false;  ///< Whether a pass may begin with gradients in place.
    bool is_resumed = false;   ///< Then it is never refused for its size.
  };

  /// Reads `memory_budget`, `spill_dir` and `verbose`, and throws if one cannot be used.
  explicit LoopBudget(AcceleratorConfig config);
  ~LoopBudget();
  LoopBudget(const LoopBudget&) = delete;
  LoopBudget& operator=(const LoopBudget&) = delete;

  /// From `enter` to `leave`, all that this thread does is within the budget: updates, evaluation,
  /// saving and loading too. `weight_bytes` stands for what is held until `train` says more.
  void enter(at::Device device, int64_t weight_bytes);
  void leave();
  at::Device device() const { return device_; }

  /// Names what the passes train. Between passes only.
  void train(memory::TrainState state, Loop loop);

  /// `state_entries` is any number that changes when the optimizer gains state.
  void begin_pass(int64_t batch_bytes, int64_t state_entries);

  /// Sends away what the forward pass has saved last. Outside a pass, it does nothing.
  void end_forward();

  /// After backward. Throws c10::ValueError if a new run's first pass is far beyond any plan.
  void end_pass();

  /// Ends a pass, if there is one, and learns nothing from it.
  void abandon_pass();

  std::string describe() const;

 private:
  struct Pass;

  /// The thread's state from `enter` to `leave`.
  struct Entered {
    dispatch::Scope own_scope{dispatch::unchanged_scope(at::kCPU)};
    runtime::TableGradients::InUse no_kept_gradients{nullptr};
    int64_t weight_bytes;
  };

  BudgetKeeper& keeper() const;
  memory::Limit limit(int64_t batch_bytes) const;
  bool must_measure(int64_t batch_bytes) const;
  void plan(bool may_refuse);
  void limit_between_passes();
  void lift_limit();

  AcceleratorConfig config_;
  at::Device device_ = at::kCPU;
  int64_t budget_ = 0;
  allocator::Spill* spill_;
  Loop loop_;
  std::unique_ptr<BudgetKeeper> keeper_;

  /// The pass that the plan rests on.
  struct Measured {
    memory::Profile profile;
    int64_t batch_bytes = 0;
    int64_t trainable_bytes = 0;
  };
  std::unique_ptr<Measured> measured_;
  int64_t aim_ = 0;  ///< Below the budget, once passes have taken more than that one.
  bool has_room_to_tighten_ = true;
  int64_t state_entries_ = 0;
  int64_t overflows_ = 0;

  std::unique_ptr<Entered> entered_;
  std::unique_ptr<Pass> pass_;
  std::optional<memory::Gauge> between_passes_;
  std::optional<allocator::UnmapGuard> unmapping_;
};

}  // namespace stoker::engine
