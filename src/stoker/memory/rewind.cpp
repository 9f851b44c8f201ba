#include "stoker/memory/rewind.h"

#include <c10/core/GradMode.h>
#include <c10/core/impl/COW.h>

#include "stoker/core/random.h"
#include "stoker/memory/geometry.h"
#include "stoker/memory/recompute.h"

namespace stoker::memory {
namespace {

namespace cow = c10::impl::cow;

/// Memory that numpy can see must stay where it is.
bool is_copied_on_write(const at::Tensor& buffer) {
  const c10::Storage& storage = buffer.storage();
  return size_of(storage) > kLargestReplayedBuffer && storage.resizable() &&
         (cow::has_simple_data_ptr(*storage.unsafeGetStorageImpl()) ||
          cow::is_cow_data_ptr(storage.data_ptr()));
}

bool can_copy(const at::Tensor& buffer) {
  return is_ordinary(buffer) && buffer.is_non_overlapping_and_dense();
}

}  // namespace

Rewind::Rewind(ModelRef model, at::Device device, const std::shared_ptr<Host>& host)
    : model_(std::move(model)),
      generators_(global_generators(device, host)),
      generators_then_(generators_.save()) {
  const c10::NoGradGuard no_grad;
  for (auto& [name, buffer] : model_->buffers_and_caches()) {
    if (!can_copy(buffer)) continue;
    buffers_[name] = {buffer, is_copied_on_write(buffer) ? buffer._lazy_clone() : buffer.clone()};
  }
}

void Rewind::restore() const {
  const c10::NoGradGuard no_grad;
  generators_.load(generators_then_);
  for (const auto& [name, buffer] : model_->buffers_and_caches()) {
    const auto found = buffers_.find(name);
    if (found == buffers_.end() || !can_copy(buffer)) continue;
    const auto& [live, copy] = found->second;
    // A cache that has grown goes with attributes that we cannot see, and so stays grown.
    if (buffer.sizes() != copy.sizes() || buffer.dtype() != copy.dtype()) continue;
    if (!buffer.is_same(live)) {
      buffer.set_data(copy.clone());
    } else if (buffer.storage().data() != copy.storage().data()) {
      buffer.variable_data().copy_(copy);
    }
  }
}

int64_t Rewind::bytes_for(const Model& model) {
  int64_t bytes = 0;
  for (const auto& [name, buffer] : model.buffers_and_caches()) {
    if (can_copy(buffer) && !is_copied_on_write(buffer)) {
      bytes += static_cast<int64_t>(buffer.nbytes());
    }
  }
  return bytes;
}

}  // namespace stoker::memory
