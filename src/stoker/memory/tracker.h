#pragma once

#include <c10/core/Storage.h>

#include <memory>
#include <span>

#include "stoker/core/model.h"
#include "stoker/memory/gauge.h"

namespace stoker {

/// Measures the memory of all live tensors on a device, by phase. Trackers may overlap. On a GPU
/// they reset torch's own peak.
class MemoryTracker {
 public:
  struct Phase {
    std::string name;
    int64_t peak_bytes = 0;
    int64_t delta_bytes = 0;  ///< What is live at its end, less what was at its start.
  };

  struct Result {
    int64_t peak_bytes = 0;
    int64_t delta_bytes = 0;
    int64_t capacity_bytes = 0;  ///< Of the device, or of the RAM within any container's limit.
    std::vector<Phase> phases;   ///< A name that came again has its highest peak and summed delta.
  };

  /// By default, the best device present.
  explicit MemoryTracker(std::optional<at::Device> device = std::nullopt);

  /// The pool does not know of CPU tensors from before Stoker's first use. Those among `earlier`
  /// are counted too, until a phase begins without them.
  void start(std::span<const at::Tensor> earlier = {});

  /// Ends any phase, and begins one. An empty name begins none.
  void phase(std::string name);

  Result stop();

  /// Empty between phases.
  const std::string& present_phase() const { return present_.name; }
  bool is_running() const { return is_running_; }

 private:
  int64_t live_bytes() const;
  int64_t earlier_bytes() const;
  void begin(std::string name);
  void end();

  at::Device device_;
  bool is_running_ = false;
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> earlier_;
  std::optional<allocator::pool::PeakWatch> watch_;
  std::optional<memory::Gauge> gauge_;
  Phase present_;
  int64_t live_at_begin_ = 0;
  int64_t earlier_at_begin_ = 0;
  Result result_;
};

/// The bytes of a model's parameters, with tied ones once.
int64_t estimate_model_memory(const ModelRef& model);

/// Gives memory that no tensor uses back to the system, on the CPU and on any GPU.
void empty_cache();

}  // namespace stoker
