#include "stoker/memory/gauge.h"

#include <ATen/DeviceAccelerator.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/ones.h>
#include <c10/core/InferenceMode.h>

#include <mutex>

#include "stoker/dispatch/scope.h"
#include "stoker/hardware/device.h"

namespace stoker::memory {
namespace {

std::mutex mutex;
std::vector<Gauge*> on_gpus;

auto allocated_on(c10::Device device) {
  constexpr auto kAllSizes = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
  return at::accelerator::getDeviceStats(device.index()).allocated_bytes[kAllSizes];
}

/// cuBLAS takes a workspace for each thread at its first matmul, and keeps it. That must not pass
/// for part of whatever is measured first.
void start_cublas(c10::Device device) {
  const c10::InferenceMode ordinary_tensors(false);
  const at::Tensor matrix = at::ones({16, 16}, device).requires_grad_();
  at::addmm(matrix[0], matrix, matrix).sum().backward();
}

}  // namespace

Gauge::Gauge(c10::Device device, std::optional<Limit> limit) : device_(device), limit_(limit) {
  if (device.is_cpu()) {
    meter_.emplace(limit);
    return;
  }
  const std::scoped_lock lock(mutex);
  share_peak(device);
  start_ = peak_ = allocated_on(device).current;
  on_gpus.push_back(this);
}

Gauge::~Gauge() {
  if (meter_) return;
  const std::scoped_lock lock(mutex);
  std::erase(on_gpus, this);
}

/// torch keeps one peak for each device, so every gauge takes note of it before it is reset.
void Gauge::share_peak(c10::Device device) {
  const int64_t peak = allocated_on(device).peak;
  for (Gauge* gauge : on_gpus) {
    if (gauge->device_ == device) gauge->peak_ = std::max(gauge->peak_, peak);
  }
  at::accelerator::resetPeakStats(device.index());
}

int64_t Gauge::bytes() const {
  return meter_ ? meter_->bytes() : allocated_on(device_).current - start_;
}

int64_t Gauge::take_peak() {
  if (meter_) return meter_->take_peak();
  const std::scoped_lock lock(mutex);
  share_peak(device_);
  return std::exchange(peak_, allocated_on(device_).current) - start_;
}

void Gauge::check() {
  if (meter_ || !limit_ || limit_->overflow) return;
  const std::scoped_lock lock(mutex);
  share_peak(device_);
  if (peak_ - start_ > limit_->room_bytes) limit_->refuse(peak_ - start_);
}

void release_cached_memory(c10::Device device) {
  device.is_cpu() ? allocator::pool::release_free_pages() : at::accelerator::emptyCache();
}

void prepare_to_count(c10::Device device) {
  dispatch::install_pool();
  TORCH_CHECK(!device.is_cpu() || allocator::pool::is_installed(),
              "the program has its own CPU allocator, so Stoker cannot count its tensors");
  start_device(device);
  if (!device.is_cpu()) start_cublas(device);
}

}  // namespace stoker::memory
