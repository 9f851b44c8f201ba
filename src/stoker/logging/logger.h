#pragma once

#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "stoker/io/file.h"

namespace stoker {

/// Values by name, in a fixed order.
using Metrics = std::vector<std::pair<std::string, double>>;

/// Null if there is no such name.
const double* find_metric(const Metrics& metrics, std::string_view name);

/// Adds `more`, in place of any values of the same names.
void merge_metrics(Metrics& metrics, const Metrics& more);

/// What was logged at one update.
struct Record {
  int64_t step = 0;   ///< Updates so far.
  int64_t epoch = 0;  ///< The one that the step belongs to, from 1.
  double time = 0;    ///< Seconds since 1970.
  Metrics values;
};

/// For each name, the last step that has a value.
using LastSteps = std::map<std::string, int64_t>;

struct RunInfo {
  std::string id;  ///< The same each time that the run is resumed.
  std::optional<Path> directory;
};

/// How a call of `fit` ended. A run that a signal has stopped is killed, even if it has saved.
enum class RunStatus { finished, failed, killed };

/// Somewhere that records go. A logger gets each name's steps once and in order, even across
/// resumes. Whatever it throws becomes a warning, and the record is offered again later.
class Logger {
 public:
  virtual ~Logger() = default;

  virtual std::string name() const = 0;

  /// Returns what it already holds of the run. If it cannot tell, the run's directory remembers.
  virtual std::optional<LastSteps> begin(const RunInfo& /*run*/) { return std::nullopt; }

  /// Called on a thread of the logger's own, so it may be slow.
  virtual void log(const Record& record) = 0;

  virtual void end() {}

  /// In place of `end`, for a logger that shows how the run ended.
  virtual void end_as(RunStatus /*status*/) { end(); }
};

}  // namespace stoker
