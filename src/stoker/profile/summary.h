#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "stoker/dispatch/profiler.h"

namespace stoker::profile {

/// Where a trace's time went.
class Summary {
 public:
  static constexpr const char* kStepPrefix = "ProfilerStep#";

  Summary() = default;
  explicit Summary(std::vector<dispatch::TraceEvent> events);

  /// The milliseconds in each of Stoker's phases, by their names without "stoker::".
  const std::map<std::string, double>& phases() const { return phases_; }

  /// The phases, and the `count` ops and kernels that took most time of their own.
  std::string text(int64_t count) const;

 private:
  struct Row {
    int64_t calls = 0;
    double own_ms = 0;
  };

  int64_t steps_ = 0;
  double span_ms_ = 0;
  std::map<std::string, double> phases_;
  std::map<std::string, Row> rows_;
};

}  // namespace stoker::profile
