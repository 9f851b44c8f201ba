#pragma once

// What the autograd functions of composite ops share.

#include <ATen/ops/_lazy_clone.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/COW.h>
#include <torch/csrc/autograd/custom_function.h>

#include "stoker/core/tensors.h"

namespace stoker::ops {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// Whether a backward pass must use torch's ops and not a kernel: because it is itself being
/// differentiated, or because its gradient is batched or otherwise unusual.
inline bool needs_torch_ops(const at::Tensor& gradient) {
  return c10::GradMode::is_enabled() || !is_plain_float_or_half(gradient) ||
         gradient._fw_grad(/*level=*/0).defined();
}

/// What a forward pass tells its backward pass, other than tensors. Those go through
/// `save_for_backward`, so that hooks and checkpoints see them.
template <class Facts>
class Note final : public torch::CustomClassHolder {
 public:
  explicit Note(Facts facts) : facts_(std::move(facts)) {}

  static void write(AutogradContext* context, Facts facts) {
    context->saved_data["note"] =
        c10::IValue::make_capsule(c10::make_intrusive<Note>(std::move(facts)));
  }

  static const Facts& read(AutogradContext* context) {
    return static_cast<const Note&>(*context->saved_data["note"].toCapsule()).facts_;
  }

 private:
  Facts facts_;
};

/// The tensor's present values, for saving one that torch's op would not save and that the user may
/// therefore go on to change in place. The memory is shared until either side writes to it.
inline at::Tensor snapshot(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.storage();
  // Memory that numpy or another process can see must stay where it is.
  const bool is_private =
      storage.resizable() &&
      (storage.data_ptr().get_deleter() == c10::GetCPUAllocator()->raw_deleter() ||
       c10::impl::cow::is_cow_data_ptr(storage.data_ptr()));
  return is_private ? at::_lazy_clone(tensor) : tensor.clone();
}

/// Makes `values` stand for tensor input number `input` of the running backward node, so that what
/// is computed from them can be differentiated again.
inline at::Tensor as_input(const at::Tensor& values, int input) {
  at::Tensor tracked = values.tensor_data();
  const torch::autograd::Edge& edge = torch::autograd::get_current_node()->next_edge(input);
  if (edge.is_valid()) torch::autograd::impl::set_gradient_edge(tracked, edge);
  return tracked;
}

}  // namespace stoker::ops
