#pragma once

// torch's profiler, which has no public interface in C++.

#include <c10/core/Device.h>

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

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

}  // namespace stoker::dispatch
