#pragma once

#include "stoker/io/lock.h"
#include "stoker/logging/log_book.h"
#include "stoker/logging/progress_bar.h"
#include "stoker/trainer/trainer.h"
#include "stoker/trainer/window_start.h"

namespace stoker::trainer {

/// One call of `fit` or `run`. What must outlast it is in the Trainer's Progress.
class Loop {
 public:
  /// Checks the set-up, takes the run's directory and resumes from it.
  Loop(Trainer& trainer, std::optional<int64_t> epochs);

  void run();

 private:
  // loop_start.cpp
  void check_set_up() const;
  void resume(const Path& run_dir);
  void check_is_this_job(const State& saved, const std::vector<std::string>& changes) const;
  std::pair<std::string, std::string> data_identity() const;
  void claim(const Path& run_dir);

  // loop.cpp
  void train();
  bool is_finished() const;
  bool is_beyond_limit() const;
  void train_batch();
  /// Returns whether the pass is over. A rank may have no batch while others have.
  bool train_on(const std::optional<Tree>& batch);
  Tree step_on(const Tree& batch);
  /// If `work` throws, goes back to the window's start, or if its update is made, calls
  /// `on_update`.
  void going_back_on_error(c10::function_ref<void()> work,
                           const std::function<void()>& on_update = {});
  void book_windows();
  void log_own(Metrics values);
  Tree run_batch_within(size_t add_ons, const Tree& batch);
  void note_updates();
  bool is_due(std::optional<int64_t> every, int64_t updates) const;
  /// Whether nothing is due, whatever becomes of the update that a GPU is still working on.
  bool can_run_ahead() const;
  void do_what_is_due();
  void check(bool is_last = false);
  void end_epoch();
  void tell(void (AddOn::*event)(Trainer&, const Metrics&), const Metrics& metrics);
  void close_run();
  void commit();
  void keep_best();
  void finalize_swa();
  void let_go(RunStatus status);

  // loop_ranks.cpp
  void decide_together();
  void stop_if_signalled();
  /// Of every rank's step, which is null on one that had no batch. Returns whether the pass is
  /// over.
  bool add_to_means(const Tree* step, double count);

  // loop_display.cpp
  void show_progress(const Tree& step, double count);
  void say(const std::string& line);
  int64_t current_epoch() const;
  std::string place_text() const;
  std::optional<double> fraction_done();

  Trainer& trainer_;
  Accelerator& accelerator_;
  Progress& progress_;
  TrainerConfig config_;
  std::optional<int64_t> epochs_;
  std::optional<Path> run_dir_;
  std::string monitor_;
  std::string mode_;

  std::optional<StopSignals> signals_;  ///< First, so that a signal finds all else closed.
  std::optional<io::DirectoryLock> lock_;
  std::unique_ptr<logging::LogBook> log_book_;
  std::optional<logging::ProgressBar> bar_;
  std::optional<WindowStart> window_start_;

  bool is_whole_ = false;  ///< Whether the state could be saved, if an exception came now.
  bool is_stopping_ = false;
  int agreed_signal_ = 0;
  bool is_unsaved_ = false;
  bool wants_save_ = false;
  bool has_new_best_ = false;
  int64_t attempts_before_epoch_ = -1;
  int64_t attempts_booked_ = 0;
  int64_t last_epoch_size_ = 0;
  double samples_since_log_ = 0;
  std::chrono::steady_clock::time_point logged_at_ = std::chrono::steady_clock::now();
  Means since_shown_;
};

}  // namespace stoker::trainer
