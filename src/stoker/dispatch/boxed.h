#pragma once

// A call of any op, as the dispatcher's fallbacks get it: with its arguments on a stack.

#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>
#include <ATen/core/stack.h>
#include <c10/util/FunctionRef.h>

#include <span>

namespace c10 {
class OperatorHandle;
}

namespace stoker::dispatch {

/// A handler must leave the results in place of the arguments, by `run` or by `set_results`.
class BoxedOp {
 public:
  using Handler = void (*)(const BoxedOp&);

  BoxedOp(const c10::OperatorHandle& op, torch::jit::Stack& stack);

  const c10::FunctionSchema& schema() const { return schema_; }
  bool is_pointwise() const;

  std::span<c10::IValue> arguments() const {
    return std::span(stack_).last(schema_.arguments().size());
  }
  std::span<c10::IValue> results() const {
    return std::span(stack_).last(schema_.returns().size());
  }

  /// Dispatches the op anew, on the arguments as they are now.
  void run() const;

  /// True, for a handler that says whether it took the op.
  template <class... Results>
  bool set_results(Results... results) const {
    torch::jit::drop(stack_, schema_.arguments().size());
    torch::jit::push(stack_, std::move(results)...);
    return true;
  }

  /// These leave the arguments in place. The second calls the ops that torch builds this one from.
  at::Tensor result() const;
  at::Tensor result_of_composite() const;

 private:
  const c10::OperatorHandle& op_;
  const c10::FunctionSchema& schema_;
  torch::jit::Stack& stack_;
};

template <class Values>
void for_each_tensor(const Values& values, const auto& work) {
  for (const c10::IValue& value : values) {
    if (value.isTensor() && value.toTensor().defined()) work(value.toTensor());
    if (value.isList()) for_each_tensor(value.toListRef(), work);
  }
}

/// Replaces the tensor that `value` is, or those of the list that it is.
void replace_tensors(c10::IValue& value, c10::function_ref<at::Tensor(const at::Tensor&)> change);

/// Whether torch has a kernel of the op, as "aten::add", for the tensor's device.
bool has_kernel(const char* op, const at::Tensor& tensor);

}  // namespace stoker::dispatch
