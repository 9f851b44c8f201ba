#pragma once

#include <deque>

#include "stoker/checkpoint/sealed.h"
#include "stoker/engine/update_tracker.h"
#include "stoker/trainer.h"
#include "stoker/trainer/means.h"

namespace stoker::trainer {

/// All that the loop knows. A run that has this back, and its Accelerator's state, goes on as if it
/// had never stopped; so whatever is due but not yet done must show here.
struct Progress {
  /// Sets the values of an epoch, counted from 0.
  static void record(History& history, int64_t epoch, const Metrics& values);

  /// Ends `of_window`. Its update was attempt number `attempt`, or 0 if there was none.
  void close_window(int64_t attempt) { closed.emplace_back(attempt, std::exchange(of_window, {})); }

  /// Adds to the means each closed window that is known not to have been skipped. Does not wait.
  void book_windows(const engine::UpdateTracker& tracker);

  /// Whether work that is done `every` so many updates is due, once there have been `updates`.
  bool is_due(std::optional<int64_t> every, int64_t updates) const {
    return every && updates / *every > settled_update / *every;
  }

  bool is_out_of_patience(const TrainerConfig& config) const {
    const std::optional<int64_t>& patience = config.early_stopping_patience;
    return patience && checks_since_best >= std::max<int64_t>(*patience, 1);
  }

  Metrics epoch_summary(double learning_rate) const;

  State state_dict() const;
  void load_state_dict(const State& state);

  int64_t epoch = 0;           ///< Those that are complete.
  bool is_epoch_over = false;  ///< Its batches are all done, and its closing work is not.
  checkpoint::Place place;
  int64_t settled_update = 0;      ///< The last whose periodic work is done.
  checkpoint::Place checked;       ///< Where the monitored value was last looked at.
  bool was_check_counted = false;  ///< As one that only closed the run was not.

  Means of_window;
  std::deque<std::pair<int64_t, Means>> closed;  ///< Not saved, since a save waits for them.
  Means of_epoch;
  Means since_check;
  Means since_log;
  Metrics validation;  ///< The latest.
  History history{{"train_loss", {}}, {"val_loss", {}}, {"lr", {}}};

  std::string goal;  ///< What `best` is the best of: "min val_loss".
  std::optional<Best> best;
  int64_t checks_since_best = 0;

  /// For each loader that the run has trained on, its signature and a checksum of its fingerprint.
  std::vector<std::pair<std::string, std::string>> data;

  /// The settled starts of `history` and `data`, as `state_dict` last gave them.
  mutable checkpoint::SealedBlocks early_history;
  mutable checkpoint::SealedBlocks early_data;
};

}  // namespace stoker::trainer
