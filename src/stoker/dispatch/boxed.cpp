#include "stoker/dispatch/boxed.h"

#include <ATen/core/dispatch/Dispatcher.h>

namespace stoker::dispatch {

BoxedOp::BoxedOp(const c10::OperatorHandle& op, torch::jit::Stack& stack)
    : op_(op), schema_(op.schema()), stack_(stack) {}

bool BoxedOp::is_pointwise() const { return op_.hasTag(at::Tag::pointwise); }

void BoxedOp::run() const { op_.callBoxed(stack_); }

at::Tensor BoxedOp::result() const {
  torch::jit::Stack copy(arguments().begin(), arguments().end());
  op_.callBoxed(copy);
  return std::move(copy.front()).toTensor();
}

at::Tensor BoxedOp::result_of_composite() const {
  torch::jit::Stack copy(arguments().begin(), arguments().end());
  op_.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, copy);
  return std::move(copy.front()).toTensor();
}

void replace_tensors(c10::IValue& value, c10::function_ref<at::Tensor(const at::Tensor&)> change) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) value = change(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    c10::impl::GenericList list = value.toList().copy();
    for (size_t i = 0; i < list.size(); ++i) {
      c10::IValue entry = list.get(i);
      replace_tensors(entry, change);
      list.set(i, entry);
    }
    value = list;
  }
}

bool has_kernel(const char* op, const at::Tensor& tensor) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(op, "").hasKernelForDispatchKey(
      tensor.options().computeDispatchKey());
}

}  // namespace stoker::dispatch
