#pragma once

#include <deque>
#include <map>

#include "stoker/checkpoint/series.h"
#include "stoker/trainer/means.h"

namespace stoker {

class UpdateTracker;

/// A list with an entry for each epoch, by name: "train_loss", "val_loss", "lr", "val_<metric>".
/// Validation's values are its latest, and NaN before its first. Without it, "val_loss" is empty.
using History = std::map<std::string, std::vector<double>>;

/// The best value of what is monitored, and when it was seen.
struct Best {
  double value = 0;
  int64_t epoch = 0;  ///< From 1.
  checkpoint::Place place;
};

namespace trainer {

/// All that the loop knows. A run that has this back, and its Accelerator's state, goes on as if it
/// had never stopped; so whatever is due but not yet done must show here.
struct Progress {
  /// Sets the values of an epoch, counted from 0.
  static void record(History& history, int64_t epoch, const Metrics& values);

  /// Ends `of_window`. Its update was attempt number `attempt`, or 0 if there was none.
  void close_window(int64_t attempt) { closed.emplace_back(attempt, std::exchange(of_window, {})); }

  /// Adds to the means each closed window that is known not to have been skipped. Does not wait.
  void book_windows(const UpdateTracker& tracker);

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
};

}  // namespace trainer
}  // namespace stoker
