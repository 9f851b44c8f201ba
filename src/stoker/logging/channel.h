#pragma once

#include <unistd.h>

#include <chrono>
#include <deque>
#include <memory>
#include <mutex>

#include "stoker/core/worker.h"
#include "stoker/io/file.h"
#include "stoker/logging.h"

namespace stoker::logging {

/// Leaves out the values that `held` covers, and makes it cover the rest.
Record take_new(Record record, LastSteps& held);

/// Stands between training and one logger, which may be slow, may fail, and cannot take anything
/// back. Records wait here until the logger has accepted them.
class Channel {
 public:
  /// While a logger is down, older records than this many are dropped.
  static constexpr size_t kMaxBacklog = 100'000;

  /// Begins the logger. If that fails, it warns and takes no records.
  Channel(std::shared_ptr<Logger> logger, const RunInfo& run);

  void send(const Record& record);

  /// Makes a last try at the backlog, and ends the logger. In a forked child it does nothing.
  void close(RunStatus status);

 private:
  using Clock = std::chrono::steady_clock;

  void drain();
  void warn_of_failure();

  std::shared_ptr<Logger> logger_;
  std::string name_;
  pid_t process_ = getpid();
  bool is_open_ = false;
  bool has_warned_ = false;
  LastSteps sent_;
  std::optional<io::KeptFile> sent_log_;  ///< What a logger that cannot tell has accepted.

  std::mutex mutex_;  ///< For what follows.
  std::deque<Record> backlog_;
  bool is_draining_ = false;
  std::string failure_;
  std::chrono::seconds pause_{1};
  Clock::time_point retry_at_;

  Worker worker_;  ///< Last, so that its jobs end before the rest does.
};

}  // namespace stoker::logging
