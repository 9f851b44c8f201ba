#pragma once

// Copies that share their memory until either side writes to it.

#include <ATen/core/Tensor.h>

namespace stoker::dispatch {

bool is_copy_on_write(const c10::Storage& storage);

/// Not if numpy or another process can see the memory, which must then stay where it is.
bool can_copy_on_write(const c10::Storage& storage);

/// Whether it is copy-on-write, and another storage still has the same memory.
bool is_shared_on_write(const c10::Storage& storage);

c10::Storage lazy_clone(const c10::Storage& storage);

/// An activation's present values, for saving one that torch's op would not save and that the user
/// may therefore go on to change in place. Only memory of the CPU's allocator is shared.
at::Tensor snapshot(const at::Tensor& tensor);

/// The same for a tensor that may be a weight: on any device, without history, and safe beside
/// other threads and later resizing.
at::Tensor values_now(const at::Tensor& tensor);

/// A weight that was loaded from a file is in memory that torch will not share on those terms. This
/// lifts that, if nothing else refers to the memory. The weight stays where it is.
void make_shareable(const at::Tensor& weight);

}  // namespace stoker::dispatch
