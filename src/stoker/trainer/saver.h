#pragma once

#include <deque>
#include <exception>
#include <map>

#include "stoker/checkpoint/parts.h"
#include "stoker/checkpoint/series.h"

namespace stoker::trainer {

/// A run's writes in the background. One that fails becomes a warning, and training goes on.
class Saver {
 public:
  Saver() = default;
  ~Saver();
  Saver(const Saver&) = delete;
  Saver& operator=(const Saver&) = delete;

  /// Adds a checkpoint to the run's series, once the log up to it is on the disk.
  void save(const checkpoint::Parts& parts, const Path& run_dir, checkpoint::Place place,
            bool is_best, int64_t keep_last, const checkpoint::RankGroup& ranks);

  /// `write` must own all that it reads.
  void post(std::string what, std::function<void()> write);

  /// Warns of each write that has failed since the last call.
  void report_failures();

  /// The same, once every write has ended. Returns whether the latest checkpoint was written.
  bool wait();

  /// Waits, and throws the failure of any write that a later one of its kind has not made good.
  void finish();

  /// Whether a checkpoint with the run's best weights is known to be on the disk.
  bool has_best() const { return has_best_; }
  void set_has_best(bool has_best) { has_best_ = has_best; }

 private:
  struct Write {
    std::string what;
    std::future<void> done;
    bool is_checkpoint = false;
    bool is_best = false;
  };

  std::deque<Write> writes_;
  std::map<std::string, std::exception_ptr> failures_;  ///< By kind of write.
  bool has_latest_ = true;
  bool has_best_ = false;
};

}  // namespace stoker::trainer
