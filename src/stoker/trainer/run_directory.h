#pragma once

#include "stoker/io/lock.h"
#include "stoker/trainer/display.h"

namespace stoker::trainer {

/// A fit's hold on its `run_dir`: resuming from it, and adding checkpoints to it. Without one, it
/// does nothing.
class RunDirectory {
 public:
  /// Locks it and resumes. Whatever can be refused is refused here, before any training is done.
  RunDirectory(Run& run, const FitOptions& options, Display& display);

  /// The state is no longer that of the last checkpoint.
  void note_change() { is_unsaved_ = true; }

  /// The directory may have been replaced or removed since the last write.
  void renew_lock() {
    if (lock_) lock_->renew();
  }

  /// In the background, unless nothing has changed.
  void save();

 private:
  void claim(const Path& run_dir);
  void resume(const Path& run_dir, Display& display);
  void check_is_this_job(const Path& run_dir, const State& saved,
                         const std::vector<std::string>& changes) const;
  std::pair<std::string, std::string> data_identity() const;

  Run& run_;
  const FitOptions& options_;
  std::optional<io::DirectoryLock> lock_;
  bool is_unsaved_ = false;
  int64_t most_checkpoints_ = 0;  ///< Those that were there, and the saves since.
};

}  // namespace stoker::trainer
