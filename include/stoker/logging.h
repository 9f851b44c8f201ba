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

/// The value of this name, or null.
const double* find_metric(const Metrics& metrics, std::string_view name);

/// Adds `more`, in place of any values of the same names.
void merge_metrics(Metrics& metrics, const Metrics& more);

/// What was logged at one update.
struct Record {
  int64_t step = 0;   ///< Updates so far.
  int64_t epoch = 0;  ///< The one that the step belongs to, from 1.
  double time = 0;    ///< Seconds since 1970.
  Metrics values;     ///< The loss, the learning rate and so on.
};

/// For each name, the last step that has a value.
using LastSteps = std::map<std::string, int64_t>;

/// The run that a Logger is about to get the records of.
struct RunInfo {
  std::string id;                 ///< The same each time that the run is resumed.
  std::optional<Path> directory;  ///< The Trainer's `run_dir`, if it has one.
};

/// How a call of `fit` ended. A run that a signal has stopped is killed, even if it has saved.
enum class RunStatus { finished, failed, killed };

/// The base class of loggers, which `Trainer::add_logger` takes. A logger gets each metric's steps
/// once and in order, even across resumes. Whatever it throws becomes a warning, and the record is
/// offered again later.
class Logger {
 public:
  virtual ~Logger() = default;

  /// What warnings call it.
  virtual std::string name() const = 0;

  /// Called before the first record. Returns the last step that it already holds of each metric. If
  /// it cannot tell, the run's directory remembers.
  virtual std::optional<LastSteps> begin(const RunInfo& /*run*/) { return std::nullopt; }

  /// Takes one record. It is called on a thread of the logger's own, so it may be slow.
  virtual void log(const Record& record) = 0;

  /// Called when `fit` ends.
  virtual void end() {}

  /// Override this in place of `end` to learn how the run ended.
  virtual void end_as(RunStatus /*status*/) { end(); }
};

/// Writes TensorBoard's event files. A run has one file, which a resume writes anew from the log.
class TensorBoardLogger final : public Logger {
 public:
  /// `log_dir` is by default "tensorboard" in the run's directory, or without one, a folder in
  /// "runs" that is named by the run's id.
  explicit TensorBoardLogger(std::optional<Path> log_dir = std::nullopt);
  ~TensorBoardLogger() override;

  std::string name() const override { return "TensorBoard"; }
  std::optional<LastSteps> begin(const RunInfo& run) override;
  void log(const Record& record) override;
  void end() override;

 private:
  struct Written;

  void write_event(const std::string& event);

  std::optional<Path> log_dir_;
  std::unique_ptr<io::KeptFile> file_;
  std::unique_ptr<Written> written_;
};

/// Writes one self-contained HTML page of a run's curves, by default as "report.html" in its
/// directory. Returns the page's path. The run may still be going.
Path write_report(const Path& run_dir, const std::optional<Path>& page = std::nullopt);

}  // namespace stoker
