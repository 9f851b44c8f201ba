#pragma once

// NVIDIA's GPUs, as their driver describes them. Its libraries are loaded when first asked for, and
// no context is started.

#include <cstdint>
#include <optional>
#include <string>

namespace stoker {

/// What the driver will not tell, as of a MIG instance's clocks, is nothing.
struct Gpu {
  int index = 0;  ///< CUDA's, which CUDA_VISIBLE_DEVICES changes. NVML's own may differ.
  std::string name;
  std::string cuda_version;  ///< The newest that the driver runs.
  std::optional<int64_t> cores;
  std::optional<int64_t> clock_mhz;
  std::optional<int64_t> highest_clock_mhz;
  std::optional<int64_t> total_bytes;
  std::optional<int64_t> free_bytes;
};

/// 0 without a driver.
int gpu_count();

/// As 80 for Ampere. Nothing if the driver does not know the GPU.
std::optional<int> compute_capability(int device_num);

/// Throws c10::ValueError if there is no such GPU, and c10::Error if NVML cannot find it.
Gpu describe_gpu(int device_num);

/// Peak FP32 TFLOPS, from the cores and the present or the highest clock. Nothing without CUDA, or
/// if the driver tells neither. Throws c10::ValueError for a bad index.
std::optional<double> get_tflops(int device_num = 0, bool highest_clock = false);

/// A few lines for people. If there is no such GPU, they say so.
std::string get_gpu_stats(int device_num = 0);

}  // namespace stoker
