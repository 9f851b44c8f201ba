#pragma once

// What the machine has: its memory, its cores and its GPUs.

#include <c10/core/Device.h>

#include <cstdint>
#include <optional>
#include <string>

namespace stoker {

/// Formats a byte count, such as "1.50 GiB".
std::string format_bytes(double bytes);

/// The memory of one device.
struct DeviceMemory {
  c10::Device device = c10::kCPU;  ///< The device.
  int64_t total_bytes = 0;         ///< All that it has.
  int64_t free_bytes = 0;          ///< What is not in use.
};

/// A device's memory. For the CPU, that is RAM within any container's limit. Asking a GPU starts
/// its context.
DeviceMemory memory_of(c10::Device device);

/// The machine's memory, and what is left of it.
struct MemoryProfile {
  int64_t ram_bytes = 0;                         ///< All of the RAM.
  int64_t available_ram_bytes = 0;               ///< What can still be allocated.
  std::optional<int64_t> container_limit_bytes;  ///< From cgroups, if there is a limit.
  int64_t cores = 0;                             ///< The CPU cores that the process may use.
  /// The current GPU of CUDA, ROCm, XPU or MPS. Asking the others would start a context on each.
  std::optional<DeviceMemory> device;

  /// A few lines for printing.
  std::string text() const;
};

/// Reads the RAM, any container's limit, and the current GPU's memory.
MemoryProfile detect_memory();

// These two ask NVIDIA's driver, and start no context.

/// An NVIDIA GPU's peak FP32 TFLOPS, from its cores and the present or the highest clock. Nothing
/// without CUDA, or if the driver tells neither. Throws c10::ValueError for a bad index.
std::optional<double> get_tflops(int device_num = 0, bool highest_clock = false);

/// An NVIDIA GPU's name, CUDA version and memory, as text. If there is no such GPU, it says so.
std::string get_gpu_stats(int device_num = 0);

}  // namespace stoker
