#pragma once

#include <unistd.h>

#include <chrono>
#include <deque>
#include <list>
#include <memory>
#include <mutex>

#include "stoker/core/worker.h"
#include "stoker/io/file.h"
#include "stoker/logging.h"
#include "stoker/logging/json_lines.h"

namespace stoker::logging {

/// Stands between training and one logger, which may be slow, may fail, and cannot take anything
/// back. Records wait here until the logger has accepted them.
class Channel {
 public:
  /// While a logger is down, older records than this many are dropped.
  static constexpr size_t kMaxBacklog = 100'000;

  /// Begins the logger. If that fails, it warns and takes no records.
  Channel(std::shared_ptr<Logger> logger, const RunInfo& run, LastStepsReader& reader);

  /// Whether a log that has come this far has anything to send.
  bool lacks_any_of(const LastSteps& logged) const;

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

/// The id of the run in `directory`, which is made up and written there the first time. Without a
/// directory, a new one.
std::string run_id(const std::optional<Path>& directory);

/// A run's log. The JSON Lines file in its directory is the true copy, and loggers follow it.
class LogBook {
 public:
  /// Takes the file back to `step`, where the run resumes, and sends each logger what it lacks.
  /// A `reader` that earlier books have used spares this one from reading what they did.
  LogBook(const RunInfo& run, int64_t step, const std::vector<std::shared_ptr<Logger>>& loggers,
          LastStepsReader& reader);

  /// Closes it as failed, if it is still open.
  ~LogBook();
  LogBook(const LogBook&) = delete;
  LogBook& operator=(const LogBook&) = delete;

  // In these, a failure becomes a warning.

  void write(Record record);

  /// Puts the log and the run's id back, if they or their directory were replaced or removed.
  void restore();

  void close(RunStatus status);

 private:
  void add_to_file(std::string_view lines);

  RunInfo run_;
  std::optional<io::KeptFile> file_;
  LastSteps written_;
  bool is_failing_ = false;
  std::list<Channel> channels_;
};

}  // namespace stoker::logging
