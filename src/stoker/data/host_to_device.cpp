#include "stoker/data/host_to_device.h"

#include <c10/core/StreamGuard.h>

#include <mutex>
#include <unordered_map>

#include "stoker/core/span.h"
#include "stoker/core/tensors.h"
#include "stoker/hardware/device.h"

namespace stoker::data {
namespace {

/// Always the same, since torch keeps each stream's freed memory for that stream alone.
c10::Stream stream_for_batches(c10::Device device) {
  static std::mutex mutex;
  static auto& streams = *new std::unordered_map<c10::Device, c10::Stream>;
  const std::scoped_lock lock(mutex);
  const auto known = streams.find(device);
  if (known != streams.end()) return known->second;
  const c10::impl::VirtualGuardImpl backend(device.type());
  return streams.emplace(device, backend.getStreamFromGlobalPool(device)).first->second;
}

}  // namespace

HostToDeviceCopy::HostToDeviceCopy(const Tree& batch, c10::Device device) {
  std::optional<Span> in_trace;
  batch_ = batch.map([&](const at::Tensor& tensor) {
    if (tensor.device() == device) return tensor;
    if (!in_trace) in_trace.emplace(phase::kMoveBatch);
    // Autograd would run a copy's backward pass on the copy's stream.
    if (!has_copy_streams(device) || !is_plain_cpu(tensor) || tensor.requires_grad())
      return tensor.to(device);
    if (!copied_) copied_.emplace(device.type());
    const c10::Stream user = current_stream(device);
    const c10::StreamGuard aside(stream_for_batches(device));
    at::Tensor copy = tensor.to(device, /*non_blocking=*/true);
    // Else the next batch could take this memory while the GPU still reads it.
    c10::impl::VirtualGuardImpl(device.type())
        .recordDataPtrOnStream(copy.storage().data_ptr(), user);
    return copy;
  });
  if (!copied_) return;
  copied_->record(stream_for_batches(device));
  copied_->block(current_stream(device));
}

HostToDeviceCopy::~HostToDeviceCopy() {
  try {
    if (copied_) copied_->synchronize();
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): a GPU's fault is sticky, so the
                                 // next op throws it.
  }
}

}  // namespace stoker::data
