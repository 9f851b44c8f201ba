#pragma once

#include "stoker/data/batches.h"

namespace stoker::data {

/// A run's place in its training batches. The place can be loaded before the batches are known.
class Cursor {
 public:
  /// Other batches than the present ones start their pass from the beginning.
  void attach(BatchesRef batches, const Settings& settings);

  /// Nothing at the end of the pass, until `finish_pass`.
  std::optional<Tree> next();

  /// Whether the pass is sure to have no more batches.
  bool is_exhausted() const { return is_started_ && batches_->is_exhausted(); }

  void finish_pass();

  /// Goes back to the start of the pass, unless the place was loaded and has not been used yet.
  void restart_pass();

  /// Lets something else go through the batches. `next` takes up the pass again afterwards.
  void suspend();

  const BatchesRef& batches() const { return batches_; }
  Batches::Position position() const { return position_; }

  State state_dict() const;
  void load_state_dict(const State& state);

 private:
  void hand_over_loaded();

  BatchesRef batches_;
  Batches::Position position_;
  bool is_started_ = false;
  State loaded_;  ///< The batches' own state, until they are next read.
};

}  // namespace stoker::data
