#include "stoker/memory/tracker.h"

#include <algorithm>
#include <unordered_set>

#include "stoker/core/tensors.h"
#include "stoker/hardware/device.h"
#include "stoker/hardware/memory_profile.h"

namespace stoker {

namespace pool = allocator::pool;

MemoryTracker::MemoryTracker(std::optional<at::Device> device) : device_(choose_device(device)) {
  memory::prepare_to_count(device_);
}

void MemoryTracker::start(std::span<const at::Tensor> earlier) {
  earlier_.clear();
  std::unordered_set<const void*> seen;
  for (const at::Tensor& tensor : earlier) {
    if (!device_.is_cpu() || !is_plain_cpu(tensor) || !seen.insert(tensor.storage().data()).second)
      continue;
    if (!pool::has_counted(tensor.storage().data()))
      earlier_.push_back(tensor.storage().getWeakStorageImpl());
  }
  result_ = {};
  is_running_ = true;
  begin("");
}

void MemoryTracker::phase(std::string name) {
  end();
  begin(std::move(name));
}

MemoryTracker::Result MemoryTracker::stop() {
  end();
  is_running_ = false;
  watch_.reset();
  gauge_.reset();
  earlier_.clear();
  present_ = {};
  result_.capacity_bytes = memory_of(device_).total_bytes;
  return result_;
}

int64_t MemoryTracker::earlier_bytes() const {
  int64_t bytes = 0;
  for (const auto& weak : earlier_) {
    // A storage that was resized or copied on write has moved into the pool.
    const auto storage = weak.lock();
    if (storage && !pool::has_counted(storage->data()))
      bytes += static_cast<int64_t>(storage->nbytes());
  }
  return bytes;
}

int64_t MemoryTracker::live_bytes() const {
  return gauge_ ? gauge_->start_bytes() + gauge_->bytes()
                : pool::stats().live_bytes + earlier_bytes();
}

void MemoryTracker::begin(std::string name) {
  present_ = {std::move(name)};
  device_.is_cpu() ? void(watch_.emplace()) : void(gauge_.emplace(device_));
  earlier_at_begin_ = earlier_bytes();
  live_at_begin_ = live_bytes();
}

void MemoryTracker::end() {
  TORCH_CHECK(is_running_, "the MemoryTracker is not running; call start() first");
  int64_t peak = watch_ ? watch_->peak_bytes() + earlier_at_begin_ : 0;
  if (gauge_) peak = gauge_->start_bytes() + gauge_->take_peak();
  const int64_t delta = live_bytes() - live_at_begin_;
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
