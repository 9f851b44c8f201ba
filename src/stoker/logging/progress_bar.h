#pragma once

#include <chrono>
#include <memory>

#include "stoker/core/host.h"
#include "stoker/logging.h"

namespace stoker::logging {

/// Shows how a run is going: one line that is redrawn on a terminal, and else plain lines.
class ProgressBar {
 public:
  struct Status {
    std::string place;               ///< "epoch 2/10  update 340"
    std::optional<double> fraction;  ///< Of the whole run.
    Metrics values;
  };

  explicit ProgressBar(std::shared_ptr<Host> host);

  /// Counts a batch. True if it is time for `show`.
  bool advance(double samples);

  void show(const Status& status);

  /// Prints a line that stays.
  void say(const std::string& line);

  /// Takes the bar off the screen until the next `show`.
  void clear();

  /// "loss 0.3121  lr 0.0003"
  static std::string text_of(const Metrics& values);

 private:
  using Clock = std::chrono::steady_clock;

  std::string time_left(double fraction, Clock::time_point now);

  std::shared_ptr<Host> host_;
  int columns_;
  bool is_drawn_ = false;
  Clock::time_point shown_at_ = Clock::now();
  double samples_ = 0;
  /// The first time and fraction shown.
  std::optional<std::pair<Clock::time_point, double>> first_;
};

}  // namespace stoker::logging
