#pragma once

// An offloaded tensor is an ordinary CPU tensor whose storage is an OffloadBuffer, in RAM or in a
// mapped file. It can be read and written at any time, so state dicts and optimizers need not know.

#include <span>

#include "stoker/memory/offload/store.h"

namespace stoker::memory {

class OffloadedWeights;

struct OffloadBuffer {
  /// Null for a tensor that is not offloaded.
  static OffloadBuffer* of(const at::Tensor& tensor);

  c10::DataPtr memory;
  allocator::Spill* spill;                  ///< Null in RAM.
  std::weak_ptr<OffloadedWeights> weights;  ///< What brings it to the device, if it is a weight.
};

/// Whether a tensor of this device could be offloaded, or is.
bool can_offload(const at::Tensor& tensor, c10::Device device);

/// Whether it takes up the device's memory now.
bool is_resident(const at::Tensor& tensor, c10::Device device);

/// Both keep each tensor object, as `Module::to` does, and tensors that share memory still do.
void move_to_store(std::span<const at::Tensor> tensors, OffloadStore& store, int footprint = 1);
void move_to_device(std::span<const at::Tensor> tensors, OffloadStore& store);

/// The parameters, and then the buffers and caches.
std::vector<at::Tensor> weights_and_buffers(const Model& model);

/// Those that the weights have.
std::vector<at::Tensor> gradients_of(std::span<const at::Tensor> weights);

/// Of the tensors' memory, with shared memory once.
int64_t total_bytes(std::span<const at::Tensor> tensors);

}  // namespace stoker::memory
