#pragma once

#include <c10/core/Device.h>

#include <optional>

#include "stoker/allocator/pool.h"

namespace stoker::memory {

using allocator::pool::Limit;

/// The tensor memory that is taken on a device from now on, less what is freed.
///
/// On the CPU, a tensor that would pass the limit is refused. A GPU's allocator has no such hook,
/// and running out there is harmless, so there the limit is tested by `check`. Gauges may overlap,
/// but on a GPU they reset torch's own peak.
class Gauge {
 public:
  explicit Gauge(c10::Device device, std::optional<Limit> limit = std::nullopt);
  ~Gauge();
  Gauge(const Gauge&) = delete;
  Gauge& operator=(const Gauge&) = delete;

  int64_t bytes() const;

  /// The most that `bytes` has been since the last call.
  int64_t take_peak();

  /// Throws c10::OutOfMemoryError if the limit has been passed since the last `take_peak`,
  /// unless it is one that may overflow.
  void check();

  /// What the device held when the gauge was made. Zero on the CPU.
  int64_t start_bytes() const { return start_; }

 private:
  static void share_peak(c10::Device device);

  c10::Device device_;
  std::optional<Limit> limit_;
  std::optional<allocator::pool::Meter> meter_;
  int64_t start_ = 0;
  int64_t peak_ = 0;
};

/// Gives back what the allocator holds and no tensor uses.
void release_cached_memory(c10::Device device);

/// Installs the pool, or starts the GPU. Throws if the device's tensors cannot be counted.
/// It may run a backward pass, so Python must not hold its lock.
void prepare_to_count(c10::Device device);

}  // namespace stoker::memory
