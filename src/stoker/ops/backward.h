#pragma once

// What the autograd functions of composite ops share.

#include <torch/csrc/autograd/custom_function.h>

#include "stoker/core/tensors.h"
#include "stoker/dispatch/copy_on_write.h"

namespace stoker::ops {

using dispatch::snapshot;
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
template <class Info>
class SavedInfo final : public torch::CustomClassHolder {
 public:
  explicit SavedInfo(Info info) : info_(std::move(info)) {}

  static void write(AutogradContext* context, Info info) {
    context->saved_data["info"] =
        c10::IValue::make_capsule(c10::make_intrusive<SavedInfo>(std::move(info)));
  }

  static const Info& read(AutogradContext* context) {
    return static_cast<const SavedInfo&>(*context->saved_data["info"].toCapsule()).info_;
  }

 private:
  Info info_;
};

/// Makes `values` stand for tensor input number `input` of the running backward node, so that what
/// is computed from them can be differentiated again.
inline at::Tensor as_input(const at::Tensor& values, int input) {
  at::Tensor tracked = values.tensor_data();
  const torch::autograd::Edge& edge = torch::autograd::get_current_node()->next_edge(input);
  if (edge.is_valid()) torch::autograd::impl::set_gradient_edge(tracked, edge);
  return tracked;
}

}  // namespace stoker::ops
