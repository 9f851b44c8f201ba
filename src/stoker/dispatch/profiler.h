#pragma once

// Timing ops: by torch's profiler, which has no public interface in C++, or by a lighter recorder.

#include <c10/core/Device.h>

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "stoker/report.h"

namespace stoker::dispatch {

/// Something that a trace shows, on a thread of the host or a stream of a GPU.
struct TraceEvent {
  std::string name;
  bool is_on_gpu = false;
  int64_t lane = 0;
  int64_t start_ns = 0;
  int64_t end_ns = 0;
};

/// On this thread.
bool is_profiler_running();

/// Records this thread, and the kernels of any GPU of that type.
void start_profiler(c10::DeviceType gpu);

/// Writes what was recorded to a file that Perfetto opens, and returns it too.
std::vector<TraceEvent> stop_profiler(const std::filesystem::path& file);

/// Seconds in Stoker's kernels, and in each of torch's ops that torch computed.
struct OpTimes {
  double kernel_seconds = 0;
  std::map<std::string, profile::OpTime> torch_ops;

  void add(const OpTimes& others);
};

/// While it lives, times the ops of the thread that made it. It sees no op's arguments, and so
/// changes nothing. Any thread may read or destroy it.
class OpRecorder {
 public:
  /// Whether no profiler or other recorder is running. Each would skew the other's times.
  static bool would_be_alone();

  OpRecorder();
  ~OpRecorder();
  OpRecorder(const OpRecorder&) = delete;
  OpRecorder& operator=(const OpRecorder&) = delete;

  /// Of the ops that have ended.
  OpTimes times() const;

 private:
  class Recording;

  std::shared_ptr<Recording> recording_;
  uint64_t callback_;
};

}  // namespace stoker::dispatch
