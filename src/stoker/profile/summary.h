#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace stoker::profile {

/// Something that a trace shows, on a thread of the host or a stream of a GPU.
struct Event {
  std::string name;
  bool is_on_gpu = false;
  int64_t lane = 0;
  int64_t start_ns = 0;
  int64_t end_ns = 0;
};

/// Where a trace's time went.
class Summary {
 public:
  static constexpr const char* kStepPrefix = "ProfilerStep#";

  Summary() = default;
  explicit Summary(std::vector<Event> events);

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
