#pragma once

// Metrics, the loggers that receive them, and the report page.

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "stoker/core/errors.h"

namespace stoker {

namespace io {
class KeptFile;
}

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

/// Writes TensorBoard's event files. A run has one file, which a resume writes anew from the log.
class TensorBoardLogger final : public Logger {
 public:
  /// By default "tensorboard" in the run's directory, or without one, "runs/<the run's id>".
  explicit TensorBoardLogger(std::optional<Path> log_dir = std::nullopt);
  ~TensorBoardLogger() override;

  std::string name() const override { return "TensorBoard"; }
  std::optional<LastSteps> begin(const RunInfo& run) override;
  void log(const Record& record) override;
  void end() override;

 private:
  void write_event(const std::string& event);

  std::optional<Path> log_dir_;
  std::unique_ptr<io::KeptFile> file_;
};

/// Writes one self-contained HTML page of a run's curves, by default as "report.html" in its
/// directory. Returns the page's path. The run may still be going.
Path write_report(const Path& run_dir, const std::optional<Path>& page = std::nullopt);

}  // namespace stoker
