#include "stoker/memory/rewind.h"

#include <c10/core/GradMode.h>
#include <c10/core/impl/COW.h>

#include "stoker/core/random.h"
#include "stoker/memory/geometry.h"
#include "stoker/memory/recompute.h"
#include "stoker/runtime/pool.h"
#include "stoker/runtime/scope.h"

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

Rewind::Rewind(const Subject& subject)
    : subject_(subject),
      generators_(global_generators(subject.device, subject.host)),
      generators_then_(generators_.save()),
      restore_attributes_(subject.model->keep_attributes()) {
  const c10::NoGradGuard no_grad;
  for (const auto& [name, buffer] : subject.model->buffers_and_caches()) {
    if (!can_copy(buffer)) continue;
    kept_.push_back({buffer, buffer.variable_data(),
                     is_copied_on_write(buffer) ? buffer._lazy_clone() : buffer.clone()});
  }
  for (const auto& [name, weight] : subject.model->parameters()) {
    if (!can_copy(weight)) continue;
    const bool is_written = subject.written_weights.contains(weight.unsafeGetTensorImpl());
    if (!is_written) uncopied_.emplace(weight.storage().unsafeGetStorageImpl(), kept_.size());
    kept_.push_back({weight, weight.variable_data(), is_written ? weight.clone() : at::Tensor()});
  }
}

void Rewind::before_write(const at::Tensor& tensor) {
  if (!tensor.has_storage()) return;
  while (const auto found = uncopied_.extract(
             tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl())) {
    Kept& kept = kept_[found.mapped()];
    const runtime::Scope without_visits(nullptr);
    const runtime::pool::Unmetered may_not_fail;
    kept.copy = kept.memory.clone();
    subject_.written_weights.insert(kept.live.unsafeGetTensorImpl());
  }
}

void Rewind::restore() const {
  const c10::NoGradGuard no_grad;
  generators_.load(generators_then_);
  restore_attributes_();
  for (const auto& [live, memory, copy] : kept_) {
    if (!live.is_alias_of(memory)) live.set_data(memory);
    if (copy.defined() && memory.storage().data() != copy.storage().data()) memory.copy_(copy);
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
