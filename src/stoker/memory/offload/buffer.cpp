#include "stoker/memory/offload/buffer.h"

#include <c10/core/CPUAllocator.h>

#include <unordered_map>
#include <unordered_set>

#include "stoker/dispatch/copy_on_write.h"
#include "stoker/dispatch/intercept.h"
#include "stoker/memory/tensor_metadata.h"

namespace stoker::memory {
namespace {

using allocator::Spill;
using Direction = OffloadStore::Direction;

void delete_buffer(void* buffer) { delete static_cast<OffloadBuffer*>(buffer); }

/// One storage at a time, so that each is freed before the next is copied.
void move_storages(std::span<const at::Tensor> tensors,
                   c10::function_ref<c10::Storage(const c10::Storage&)> copy_of) {
  std::unordered_map<const c10::StorageImpl*, size_t> places;
  const allocator::UnmapGuard in_case_of_disk;
  std::vector<std::vector<at::Tensor>> sharers;
  for (const at::Tensor& tensor : tensors) {
    const auto [place, is_new] =
        places.emplace(tensor.storage().unsafeGetStorageImpl(), sharers.size());
    if (is_new) sharers.emplace_back();
    sharers[place->second].push_back(tensor);
  }
  for (const std::vector<at::Tensor>& group : sharers) {
    const c10::Storage copy = copy_of(group.front().storage());
    for (const at::Tensor& tensor : group) {
      const at::Tensor moved = TensorMetadata(tensor).at_start_of(copy);
      moved.unsafeGetTensorImpl()->set_storage_offset(tensor.storage_offset());
      dispatch::stop_intercepting(tensor);
      tensor.set_data(moved);
      if (OffloadBuffer::of(tensor)) dispatch::start_intercepting(tensor);
    }
  }
}

}  // namespace

OffloadBuffer* OffloadBuffer::of(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_cpu() || !is_ordinary(tensor)) return nullptr;
  return tensor.storage().data_ptr().cast_context<OffloadBuffer>(&delete_buffer);
}

bool can_offload(const at::Tensor& tensor, c10::Device device) {
  if (!is_ordinary(tensor) || tensor.numel() == 0 || tensor.is_inference()) return false;
  return !device.is_cpu() ||
         (tensor.is_cpu() && tensor.storage().nbytes() >= Spill::kSmallestBytes);
}

bool is_resident(const at::Tensor& tensor, c10::Device device) {
  return tensor.defined() && tensor.device() == device &&
         !(tensor.is_cpu() && is_ordinary(tensor) && Spill::of(tensor.storage().data()));
}

void move_to_store(std::span<const at::Tensor> tensors, OffloadStore& store, int footprint) {
  std::vector<at::Tensor> moving;
  std::ranges::copy_if(tensors, std::back_inserter(moving), [&](const at::Tensor& tensor) {
    return can_offload(tensor, store.device()) && !OffloadBuffer::of(tensor);
  });
  move_storages(moving, [&](const c10::Storage& old) {
    c10::DataPtr memory = store.allocate(size_of(old), footprint);
    void* const data = memory.get();
    c10::Storage buffer(
        c10::Storage::use_byte_size_t(), old.nbytes(),
        {data, new OffloadBuffer{std::move(memory), Spill::of(data)}, &delete_buffer, c10::kCPU},
        c10::GetCPUAllocator(), /*resizable=*/true);
    store.copy(Direction::from_device, bytes_of(old), {bytes_of(buffer)});
    if (!old.device().is_cpu() || !old.resizable() || dispatch::is_copy_on_write(old))
      return buffer;
    // The storage itself moves, so that any alias which the program holds stays one.
    old.set_data_ptr_noswap(std::move(buffer.mutable_data_ptr()));
    return old;
  });
}

void move_to_device(std::span<const at::Tensor> tensors, OffloadStore& store) {
  const allocator::SpillGuard in_memory(nullptr);
  std::vector<at::Tensor> moving;
  std::ranges::copy_if(tensors, std::back_inserter(moving), [&](const at::Tensor& tensor) {
    return is_ordinary(tensor) && !is_resident(tensor, store.device());
  });
  move_storages(moving, [&](const c10::Storage& old) {
    c10::Storage storage = new_storage(size_of(old), store.device());
    store.copy(Direction::to_device, bytes_of(storage), {bytes_of(old)});
    return storage;
  });
}

std::vector<at::Tensor> weights_and_buffers(const Model& model) {
  std::vector<at::Tensor> tensors;
  for (const NamedTensors& group : {model.parameters(), model.buffers_and_caches()}) {
    for (const auto& named : group) tensors.push_back(named.second);
  }
  return tensors;
}

std::vector<at::Tensor> gradients_of(std::span<const at::Tensor> weights) {
  std::vector<at::Tensor> gradients;
  for (const at::Tensor& weight : weights) {
    if (weight.grad().defined()) gradients.push_back(weight.grad());
  }
  return gradients;
}

int64_t total_bytes(std::span<const at::Tensor> tensors) {
  int64_t bytes = 0;
  std::unordered_set<const c10::StorageImpl*> seen;
  for (const at::Tensor& tensor : tensors) {
    if (is_ordinary(tensor)) {
      if (seen.insert(tensor.storage().unsafeGetStorageImpl()).second) {
        bytes += size_of(tensor.storage());
      }
    } else if (tensor.defined() && tensor.is_sparse()) {
      bytes += total_bytes({{tensor._indices(), tensor._values()}});
    } else if (tensor.defined()) {
      bytes += tensor.numel() * tensor.element_size();
    }
  }
  return bytes;
}

}  // namespace stoker::memory
