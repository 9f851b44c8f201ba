#pragma once

#include <future>

#include "stoker/checkpoint/checkpoint.h"
#include "stoker/engine/step_executor.h"

namespace stoker::engine {

/// Lists the parts of the training state, and saves and restores them. A caller with state of its
/// own, as the Trainer is, adds to `parts()` and hands them back.
class Checkpointer {
 public:
  /// A part that loading takes in place of "model", which then has the weights for evaluation.
  static constexpr const char* kTrainingWeights = "training_weights";

  /// A part that is only written. It says what the model is, for export to other libraries.
  static constexpr const char* kArchitecture = "architecture";

  Checkpointer(const Context& context, distributed::Strategy& strategy, UpdateTracker& tracker,
               StepExecutor& executor, GradAccumulator& accumulator, data::Cursor& cursor);

  /// In the order in which they must be loaded.
  checkpoint::Parts parts();

  void register_state(const std::string& name, Stateful object, bool required);
  const checkpoint::Parts& registered() const { return registered_; }

  /// `describe` gives the part `kArchitecture`, or None.
  void describe_model_by(std::function<State()> describe) { describe_ = std::move(describe); }
  State architecture() const { return describe_ ? describe_() : State(); }

  /// The model's buffers, and the parameters that this run does not train. Waits for any save.
  checkpoint::FrozenWeights frozen_weights();

  /// Every checkpoint is made by this. It copies the parts, once the last such copy is written, and
  /// then calls `write` on the writer's thread.
  std::shared_future<void> save_async(const checkpoint::Parts& parts, bool is_best,
                                      std::function<void(const checkpoint::Snapshot&)> write);

  /// Runs `write`, which must own all that it reads, on that thread.
  static std::shared_future<void> write_async(std::function<void()> write);

  /// All or nothing. `source` names the state in errors.
  void restore(const checkpoint::Parts& parts, const State& saved, const std::string& source);

  // Accelerator gives the contracts of these.
  void save(const checkpoint::Parts& parts, const Path& directory, bool background);
  void wait_for_save();
  void load(const Path& directory);
  State state_dict();
  void load_state_dict(const State& state);

  /// While the result lives, copies of the state that a budget has no room for go to the disk.
  allocator::SpillGuard spill_copies() const;

  /// The same for a checkpoint that is read, whose tensors are whole however the model is split.
  allocator::SpillGuard spill_reads() const;

 private:
  Stateful counts_and_window();
  Stateful data_position();

  const Context& context_;
  distributed::Strategy& strategy_;
  UpdateTracker& tracker_;
  StepExecutor& executor_;
  GradAccumulator& accumulator_;
  data::Cursor& cursor_;
  Stateful added_groups_;
  checkpoint::Parts registered_;
  std::function<State()> describe_;
  std::shared_ptr<checkpoint::FrozenStore> store_ = std::make_shared<checkpoint::FrozenStore>();
  std::shared_ptr<checkpoint::FrozenStore> store_of_shards_ =
      std::make_shared<checkpoint::FrozenStore>();
  bool is_gathering_ = false;
  std::shared_future<void> latest_snapshot_;
  std::shared_future<void> latest_save_;  ///< By `save`, until it has been waited for.
};

}  // namespace stoker::engine
