#pragma once

// torch has one spare dispatch key above autograd. Every op on a tensor that carries it comes to
// Stoker first. Two kinds of tensor do: channels-last activations, and offloaded weights.

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <ATen/core/stack.h>
#include <c10/util/FunctionRef.h>

#include "stoker/core/tensors.h"

namespace c10 {
class OperatorHandle;
}

namespace stoker::dispatch {

inline constexpr c10::DispatchKeySet kMark(kLayoutMark);

inline bool is_marked(const at::Tensor& tensor) { return tensor.key_set().has(kLayoutMark); }
void mark(const at::Tensor& tensor);
void unmark(const at::Tensor& tensor);

template <class Values>
void for_each_tensor(const Values& values, const auto& work) {
  for (const c10::IValue& value : values) {
    if (value.isTensor() && value.toTensor().defined()) work(value.toTensor());
    if (value.isList()) for_each_tensor(value.toListRef(), work);
  }
}

/// Replaces the tensor that `value` is, or those of the list that it is.
void replace_tensors(c10::IValue& value, c10::function_ref<at::Tensor(const at::Tensor&)> change);

/// How a layer above claims the ops on its own marked tensors.
struct MarkOwner {
  bool (*owns)(const at::Tensor& marked);
  void (*run)(const c10::OperatorHandle& op, torch::jit::Stack* stack);
};

/// Each is set once, before any tensor of its kind is made.
inline std::atomic<const MarkOwner*> owner_of_deferred = nullptr;
inline std::atomic<const MarkOwner*> owner_of_offloaded = nullptr;

/// Who takes an op on these values. Null if the only marked ones are channels-last activations.
const MarkOwner* owner_of(c10::ArrayRef<c10::IValue> values);

/// The copy of an offloaded or sharded weight that an op is given is no leaf, and is known by this.
void name_as_visit(const at::Tensor& copy);
bool is_visit(const at::TensorBase& tensor);

}  // namespace stoker::dispatch
