#pragma once

#include "stoker/engine/engine.h"
#include "stoker/trainer/progress.h"

namespace stoker::trainer {

/// Where a run stood before a window's first batch. An error or Ctrl-C in a step discards the
/// window, and the run goes back here, so that the next `fit` skips no batch.
class WindowStart {
 public:
  WindowStart(engine::Engine& engine, Progress& progress);

  /// Whether the window's update is still to be made.
  bool is_update_outstanding() const;

  void go_back();

 private:
  engine::Engine& engine_;
  Progress& progress_;
  int64_t attempts_;
  checkpoint::Place place_;
  Means of_window_;
  std::vector<std::pair<Stateful, State>> kept_;
  std::function<void()> restore_host_;
};

}  // namespace stoker::trainer
