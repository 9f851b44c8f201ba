#pragma once

// What the machine has: its memory, its cores and its GPUs.

#include <c10/core/Device.h>

#include <cstdint>
#include <optional>
#include <string>

namespace stoker {

/// A byte count for people: "1.50 GiB".
std::string format_bytes(double bytes);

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

// These two ask NVIDIA's driver, and start no context.

/// Peak FP32 TFLOPS, from the cores and the present or the highest clock. Nothing without CUDA, or
/// if the driver tells neither. Throws c10::ValueError for a bad index.
std::optional<double> get_tflops(int device_num = 0, bool highest_clock = false);

/// A few lines for people. If there is no such GPU, they say so.
std::string get_gpu_stats(int device_num = 0);

}  // namespace stoker
