#pragma once

// How to tell whether two readings gave the same batches.

#include "stoker/core/tree.h"

namespace stoker::data {

/// Text that differs for batches with different values, but for chance.
std::string digest_of(const Tree& batch);

/// Carries a checksum on over a tensor's shape and an even sample of its values. It is quick enough
/// for every batch, and does not wait for a GPU.
uint32_t sampled_checksum(const at::Tensor& tensor, uint32_t before);

/// Warns that a resumed run is not the unbroken one, and why.
void warn_of_inexact_resume(const std::string& evidence);

}  // namespace stoker::data
