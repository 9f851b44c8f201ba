#pragma once

#include <c10/core/Device.h>

#include <optional>
#include <string>

namespace stoker {

struct DeviceMemory {
  c10::Device device = c10::kCPU;
  int64_t total_bytes = 0;
  int64_t free_bytes = 0;
};

/// For the CPU, RAM within any container's limit. Asking a GPU starts its context.
DeviceMemory memory_of(c10::Device device);

struct MemoryProfile {
  int64_t ram_bytes = 0;
  int64_t available_ram_bytes = 0;
  std::optional<int64_t> container_limit_bytes;
  int64_t cores = 0;
  /// The current one of CUDA, ROCm, XPU or MPS. Asking the others would start a context on each.
  std::optional<DeviceMemory> device;

  std::string text() const;
};

MemoryProfile detect_memory();

}  // namespace stoker
