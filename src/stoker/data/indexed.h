#pragma once

// Batches of a data set whose samples have indices. Resuming fetches none of them again.

#include <ATen/core/Generator.h>

#include "stoker/data/batches.h"

namespace stoker {

/// These mean what they do for Python's DataLoader, and give the same order from the same seed.
struct BatchOptions {
  int64_t batch_size = 1;
  bool shuffle = false;
  bool drop_last = false;
  int64_t num_workers = 0;
  std::optional<at::Generator> generator;  ///< By default, torch's global one.
};

/// Makes the batch of the samples at `indices`. It may be called on several threads at once, and
/// resumes exactly if it draws only from `random`, which is seeded for this batch.
using Fetch = std::function<Tree(const at::Tensor& indices, const at::Generator& random)>;

std::shared_ptr<Batches> sample_batches(int64_t samples, Fetch fetch, BatchOptions options);

/// Tensors in memory, whose first dimension counts the samples. Each batch is gathered whole, in
/// the same structure.
std::shared_ptr<Batches> tensor_batches(const Tree& tensors, BatchOptions options);

struct TensorSamples {
  Tree tensors;
  /// For a subset: how many samples it has, and the rows of those at some indices.
  std::optional<int64_t> count;
  std::function<at::Tensor(const at::Tensor& indices)> rows_of;
};

/// The same for samples that may change: `current` is asked for each batch. With
/// `seeds_once` it draws as a DataLoader with persistent workers, which seeds them for one pass
/// only.
std::shared_ptr<Batches> changing_tensor_batches(std::function<TensorSamples()> current,
                                                 BatchOptions options, bool seeds_once = false);

}  // namespace stoker
