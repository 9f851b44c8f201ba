#pragma once

#include "stoker/logging/log_book.h"
#include "stoker/trainer/run.h"

namespace stoker::trainer {

/// Averages the steps' values over ranks and windows, and writes the run's log and its loggers. A
/// window's values count only once its update is known to have been made.
class MetricsLogger {
 public:
  explicit MetricsLogger(Run& run) : run_(run), attempts_booked_(run.engine.tracker.attempts()) {}

  /// Only the first rank writes.
  void open(const std::optional<Path>& run_dir);

  /// Of every rank's step, which is null on one that had no batch. The same all-gather tells
  /// whether all have come to the end of the epoch, which is returned.
  bool add_step(const Tree* step, double count);

  /// For when the ranks find, only after a step, that it was the last of the epoch.
  void share_rest();

  /// Adds to the means whatever windows have been updated on. Does not wait for a GPU.
  void book_windows();

  /// The means since the last such call, the learning rate, the gradient norm and the speed.
  void log_update();
  void log_epoch_loss() { log_own({run_.epoch_summary().front()}); }

  /// Puts back a log that has been removed.
  void restore() {
    if (log_book_) log_book_->restore();
  }
  void write(Metrics values);
  void close(RunStatus status) {
    if (log_book_) log_book_->close(status);
  }

 private:
  bool all_gather(bool reads, double count, bool is_over);
  void log_own(Metrics values);

  Run& run_;
  std::unique_ptr<logging::LogBook> log_book_;
  Means unshared_;  ///< This rank's values that the others have not had.
  int64_t attempts_booked_;
  double samples_since_log_ = 0;
  std::chrono::steady_clock::time_point logged_at_ = std::chrono::steady_clock::now();
};

}  // namespace stoker::trainer
