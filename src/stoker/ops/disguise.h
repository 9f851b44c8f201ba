#pragma once

// A *disguised* tensor has the contiguous strides that it would have had without Stoker, while its
// memory is in another order. It is marked, so that ops come to channels_last.cpp first. Anything
// else that asks for its memory, as `.data` and `data_ptr()` do, has it put in order first.

#include <ATen/core/Tensor.h>

namespace stoker::ops {

bool is_disguised(const at::Tensor& tensor);

/// An op's new result, which is not contiguous, as a model is to see it.
at::Tensor disguised(const at::Tensor& stored);

/// The same tensor to autograd, with the strides that its memory has, and marked. It keeps that
/// layout whatever becomes of the original. Any other tensor is returned as it is.
at::Tensor undisguised(const at::Tensor& tensor);

/// Undoes `undisguised`. A block that is recomputed keeps its inputs undisguised and is given this,
/// so that it finds them as it first did, and rounds in the same way.
at::Tensor disguised_again(const at::Tensor& tensor);

/// Makes a tensor that is disguised, or came from `undisguised`, an ordinary contiguous one.
void put_in_order(const at::Tensor& marked);

/// Unmarks a tensor that is no longer disguised because its memory was asked for.
void end_broken_disguise(const at::Tensor& tensor);

}  // namespace stoker::ops
