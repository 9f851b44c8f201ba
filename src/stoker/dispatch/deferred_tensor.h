#pragma once

// A *deferred* tensor has a shape, strides and a history, but no memory until something reads it.

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <memory>

namespace stoker::dispatch {

/// What fills a deferred tensor and its views. Any thread may call it.
struct DeferredValues {
  virtual ~DeferredValues() = default;
  virtual bool is_stored() const = 0;
  virtual void store() const = 0;
};

/// A tensor with no memory that must never reach a user: what `DeferredValues::store` fills, after
/// `give_memory_to`.
at::Tensor unfilled(at::IntArrayRef sizes, at::IntArrayRef strides, at::TensorOptions options);
void give_memory_to(const at::Tensor& tensor);

/// The same storage as a deferred tensor with no history, and the reverse.
at::Tensor deferred_tensor(const at::Tensor& unfilled, std::shared_ptr<DeferredValues> values);
at::Tensor as_unfilled(const at::Tensor& deferred);

/// Null unless the tensor is intercepted, and is or was deferred.
DeferredValues* deferred_values_of(const at::Tensor& tensor);

/// Whether the tensor is still without memory. Its `unsafe_storage()` is the one that will get it.
bool is_deferred(const at::Tensor& tensor);

/// Makes a deferred tensor an ordinary one. Any other is left as it is.
void store_deferred(const at::Tensor& tensor);

/// Whether the tensor's history, if it needs one, is the one last noted. A custom autograd function
/// or `requires_grad_` may replace it, and a loss must then not take its short cut.
bool has_known_history(const at::Tensor& deferred);
void note_history(const at::Tensor& deferred);

/// Runs one of torch's view ops on the tensor, without storing it.
at::Tensor deferred_view(const at::Tensor& deferred, c10::function_ref<at::Tensor()> op);

}  // namespace stoker::dispatch
