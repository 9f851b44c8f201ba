#pragma once

#include <list>

#include "stoker/logging/channel.h"

namespace stoker::logging {

/// The id of the run in `directory`, which is made up and written there the first time. Without a
/// directory, a new one.
std::string run_id(const std::optional<Path>& directory);

/// A run's log. The JSON Lines file in its directory is the true copy, and loggers follow it.
class LogBook {
 public:
  /// Takes the file back to `step`, where the run resumes, and sends each logger what it lacks.
  LogBook(const RunInfo& run, int64_t step, const std::vector<std::shared_ptr<Logger>>& loggers);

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
