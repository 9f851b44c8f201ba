#pragma once

#include "stoker/data.h"

namespace stoker {

struct TensorSamples {
  Tree tensors;
  /// For a subset: how many samples it has, and the rows of those at some indices.
  std::optional<int64_t> count;
  std::function<at::Tensor(const at::Tensor& indices)> rows_of;
};

/// `tensor_batches` for samples that may change: `current` is asked for each batch. With
/// `seeds_once` it draws as a DataLoader with persistent workers, which seeds them for one epoch
/// only.
std::shared_ptr<Batches> changing_tensor_batches(std::function<TensorSamples()> current,
                                                 BatchOptions options, bool seeds_once = false);

}  // namespace stoker
