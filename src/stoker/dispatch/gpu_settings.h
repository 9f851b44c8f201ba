#pragma once

#include <functional>
#include <optional>
#include <vector>

namespace stoker::dispatch {

/// torch's switches for GPUs. The defaults leave the program's own choices.
struct GpuSettings {
  std::optional<bool> tf32;
  std::optional<bool> cudnn_benchmark;
  bool deterministic = false;
};

/// Whether torch is set to round to TF32 in matmuls, and in convolutions.
bool has_tf32_matmuls();
bool has_tf32_convolutions();

/// Sets them while it lives, and then puts back what it found. torch has one set for the whole
/// process, so other threads see them meanwhile.
class [[nodiscard]] AppliedGpuSettings {
 public:
  /// Null changes nothing.
  explicit AppliedGpuSettings(const GpuSettings* settings);
  ~AppliedGpuSettings();
  AppliedGpuSettings(const AppliedGpuSettings&) = delete;
  AppliedGpuSettings& operator=(const AppliedGpuSettings&) = delete;

 private:
  std::vector<std::function<void()>> undo_;
};

}  // namespace stoker::dispatch
