#pragma once

#include <functional>
#include <vector>

namespace stoker::runtime {

/// torch's switches for GPUs.
struct GpuSettings {
  bool tf32 = false;
  bool cudnn_benchmark = false;
  bool deterministic = false;  ///< False leaves the program's own choice.
};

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

}  // namespace stoker::runtime
