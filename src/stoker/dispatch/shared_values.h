#pragma once

#include <ATen/core/Tensor.h>

namespace stoker::dispatch {

/// The tensor's present values, on any device and without history. They share its memory until
/// either side writes to it, unless numpy or another process can see that memory.
at::Tensor values_now(const at::Tensor& tensor);

/// A weight that was loaded from a file is in memory that torch will not share on those terms. This
/// lifts that, if nothing else refers to the memory. The weight stays where it is.
void make_shareable(const at::Tensor& weight);

}  // namespace stoker::dispatch
