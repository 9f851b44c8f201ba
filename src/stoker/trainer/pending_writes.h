#pragma once

#include <deque>
#include <exception>
#include <future>
#include <map>
#include <string>

namespace stoker::trainer {

/// Watches a run's background writes. One that fails becomes a warning, and training goes on.
class PendingWrites {
 public:
  struct Write {
    std::string what;
    std::shared_future<void> done;
    bool is_checkpoint = false;  ///< Of the run's series.
    bool is_best = false;
  };

  PendingWrites() = default;
  ~PendingWrites();
  PendingWrites(const PendingWrites&) = delete;
  PendingWrites& operator=(const PendingWrites&) = delete;

  void add(Write write) { writes_.push_back(std::move(write)); }

  /// Warns of each write that has failed since the last call.
  void report_failures();

  /// The same, once every write has ended. Returns whether the latest checkpoint was written.
  bool wait();

  /// Waits, and throws the failure of any write that a later one of its kind has not made good.
  void finish();

  /// Whether any checkpoint is known to have failed, and so may have left files.
  bool has_lost_checkpoint() const { return has_lost_checkpoint_; }

  /// Whether a checkpoint with the run's best weights is known to be on the disk.
  bool has_best() const { return has_best_; }
  void set_has_best(bool has_best) { has_best_ = has_best; }

 private:
  std::deque<Write> writes_;
  std::map<std::string, std::exception_ptr> failures_;  ///< By kind of write.
  bool has_latest_ = true;
  bool has_lost_checkpoint_ = false;
  bool has_best_ = false;
};

}  // namespace stoker::trainer
