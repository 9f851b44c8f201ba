#include <algorithm>
#include <unordered_set>

#include "stoker/core/tensors.h"
#include "stoker/hardware.h"
#include "stoker/hardware/device.h"
#include "stoker/memory.h"
#include "stoker/memory/gauge.h"

namespace stoker {

namespace pool = allocator::pool;

/// Measures from when it is made: by the pool on the CPU, and by torch's counters on a GPU.
class MemoryTracker::PhaseMeter {
 public:
  using Storages = std::span<const c10::weak_intrusive_ptr<c10::StorageImpl>>;

  PhaseMeter(at::Device device, Storages earlier) : earlier_(earlier) {
    device.is_cpu() ? void(watch_.emplace()) : void(gauge_.emplace(device));
    earlier_at_start_ = earlier_bytes();
    live_at_start_ = live_bytes();
  }

  int64_t peak_bytes() {
    if (gauge_) return gauge_->start_bytes() + gauge_->take_peak();
    return watch_ ? watch_->peak_bytes() + earlier_at_start_ : 0;
  }

  int64_t delta_bytes() const { return live_bytes() - live_at_start_; }

 private:
  int64_t earlier_bytes() const {
    int64_t bytes = 0;
    for (const auto& weak : earlier_) {
      // A storage that was resized or copied on write has moved into the pool.
      const auto storage = weak.lock();
      if (storage && !pool::has_counted(storage->data()))
        bytes += static_cast<int64_t>(storage->nbytes());
    }
    return bytes;
  }

  int64_t live_bytes() const {
    return gauge_ ? gauge_->start_bytes() + gauge_->bytes()
                  : pool::stats().live_bytes + earlier_bytes();
  }

  Storages earlier_;
  std::optional<pool::PeakWatch> watch_;
  std::optional<memory::Gauge> gauge_;
  int64_t earlier_at_start_;
  int64_t live_at_start_;
};

MemoryTracker::MemoryTracker(std::optional<at::Device> device) : device_(choose_device(device)) {
  memory::prepare_to_count(device_);
}

MemoryTracker::~MemoryTracker() = default;

void MemoryTracker::start(std::span<const at::Tensor> earlier) {
  meter_.reset();
  earlier_.clear();
  std::unordered_set<const void*> seen;
  for (const at::Tensor& tensor : earlier) {
    if (!device_.is_cpu() || !is_plain_cpu(tensor) || !seen.insert(tensor.storage().data()).second)
      continue;
    if (!pool::has_counted(tensor.storage().data()))
      earlier_.push_back(tensor.storage().getWeakStorageImpl());
  }
  result_ = {};
  present_ = {};
  meter_ = std::make_unique<PhaseMeter>(device_, earlier_);
}

void MemoryTracker::phase(std::string name) {
  end_phase();
  present_ = {std::move(name)};
  meter_ = std::make_unique<PhaseMeter>(device_, earlier_);
}

MemoryTracker::Result MemoryTracker::stop() {
  end_phase();
  earlier_.clear();
  present_ = {};
  result_.capacity_bytes = memory_of(device_).total_bytes;
  return result_;
}

void MemoryTracker::end_phase() {
  TORCH_CHECK(meter_, "the MemoryTracker is not running; call start() first");
  const int64_t peak = meter_->peak_bytes();
  const int64_t delta = meter_->delta_bytes();
  meter_.reset();
  result_.peak_bytes = std::max(result_.peak_bytes, peak);
  result_.delta_bytes += delta;
  if (present_.name.empty()) return;
  auto phase = std::ranges::find(result_.phases, present_.name, &Phase::name);
  if (phase == result_.phases.end()) phase = result_.phases.insert(phase, present_);
  phase->peak_bytes = std::max(phase->peak_bytes, peak);
  phase->delta_bytes += delta;
}

int64_t estimate_model_memory(const ModelRef& model) {
  int64_t bytes = 0;
  std::unordered_set<std::string> seen;
  for (const auto& [name, parameter] : model->parameters()) {
    if (seen.insert(identity_of(parameter)).second)
      bytes += parameter.numel() * parameter.element_size();
  }
  return bytes;
}

void empty_cache() {
  memory::release_cached_memory(at::kCPU);
  if (const at::Device best = choose_device(std::nullopt); !best.is_cpu())
    memory::release_cached_memory(best);
}

}  // namespace stoker
