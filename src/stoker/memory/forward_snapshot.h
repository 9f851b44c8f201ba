#pragma once

#include "stoker/memory/train_state.h"
#include "stoker/memory/undo_log.h"

namespace stoker::memory {

/// What a forward pass may change, as it is now: the model's buffers and attributes, the global
/// generators, and whatever else a pass that is watched writes to or draws from.
class ForwardSnapshot {
 public:
  enum class Purpose { real, measuring };

  explicit ForwardSnapshot(const TrainState& train_state, Purpose purpose = Purpose::real);

  /// Runs a forward pass, during which this is the thread's current snapshot.
  void watch(c10::function_ref<void()> forward);

  /// Ctrl-C waits until everything is back.
  void restore() const;

  /// What the copies of a model's buffers take. Large ones cost nothing until they are written to.
  static int64_t bytes_for(const Model& model);

  // For a host, which knows of objects that no op shows.

  /// Null outside `watch`.
  static ForwardSnapshot* current();
  bool is_measuring() const { return purpose_ == Purpose::measuring; }
  UndoLog& undo_log() { return undo_log_; }
  void on_restore(std::function<void()> restore) { restores_.push_back(std::move(restore)); }

 private:
  Host& host_;
  Purpose purpose_;
  UndoLog undo_log_;
  std::vector<std::function<void()>> restores_;
};

}  // namespace stoker::memory
