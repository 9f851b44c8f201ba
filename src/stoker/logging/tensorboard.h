#pragma once

#include "stoker/io/kept_file.h"
#include "stoker/logging/logger.h"

namespace stoker {

/// Writes TensorBoard's event files. A run has one file, which a resume writes anew from the log.
class TensorBoardLogger final : public Logger {
 public:
  /// By default "tensorboard" in the run's directory, or without one, "runs/<the run's id>".
  explicit TensorBoardLogger(std::optional<Path> log_dir = std::nullopt)
      : log_dir_(std::move(log_dir)) {}

  std::string name() const override { return "TensorBoard"; }
  std::optional<LastSteps> begin(const RunInfo& run) override;
  void log(const Record& record) override;
  void end() override;

 private:
  void write_event(const std::string& event);

  std::optional<Path> log_dir_;
  std::optional<io::KeptFile> file_;
};

}  // namespace stoker
