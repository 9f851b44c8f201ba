// Channels-last activations that a model cannot tell from ordinary ones.
//
// In a channels-last scope, a convolution's input is copied to that layout and *marked* with a
// spare dispatch key, so that every later op on it comes here first. Ops that are known to be
// indifferent to layout run as they are and pass the mark on. Before any other op, `view` among
// them, the tensor is given the contiguous layout that it would have had without Stoker. A marked
// tensor thus never has views, which is what makes changing its layout safe.

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/conv2d.h>
#include <ATen/ops/conv2d_compositeimplicitautograd_dispatch.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/version.h>

#include <algorithm>
#include <string_view>
#include <unordered_set>

#include "stoker/ops/layout.h"
#include "stoker/ops/route.h"
#include "stoker/runtime/cuda.h"
#include "stoker/runtime/marks.h"

namespace stoker::ops {
namespace {

using runtime::for_each_tensor;
using runtime::is_marked;
using runtime::kMark;
using runtime::mark;
using runtime::unmark;

bool is_plain(const at::Tensor& tensor) {
  return is_plain_cpu(tensor) || runtime::is_plain_gpu(tensor);
}

bool is_as_torch_makes_it(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && tensor.is_contiguous() &&
         tensor.suggest_memory_format() == at::MemoryFormat::Contiguous;
}

void mark_if_rearranged(const at::Tensor& result) {
  if (!is_as_torch_makes_it(result)) mark(result);
}

/// The tensor gets new memory. What autograd has saved of it keeps the old, with the same values.
void restore(const at::Tensor& tensor) {
  unmark(tensor);
  c10::TensorImpl* target = tensor.unsafeGetTensorImpl();
  if (!tensor.is_contiguous()) {
    // No tracer or mode is to see this: without Stoker, it would not happen.
    const c10::impl::ForceDispatchKeyGuard unseen(c10::default_included_set,
                                                  c10::default_excluded_set);
    const c10::NoGradGuard no_grad;
    const at::Tensor copy = in_format(tensor.variable_data(), at::MemoryFormat::Contiguous);
    target->set_allow_tensor_metadata_change(true);
    target->set_storage_keep_dtype(copy.storage());
    target->set_storage_offset(0);
  }
  target->empty_tensor_restride(at::MemoryFormat::Contiguous);
}

bool ignores_layout(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments,
                    const runtime::ScopeSettings& scope) {
  // Beside the ops that torch itself calls pointwise.
  static const std::unordered_set<std::string_view> listed{"adaptive_avg_pool2d",
                                                           "_adaptive_avg_pool2d_backward",
                                                           "avg_pool2d",
                                                           "avg_pool2d_backward",
                                                           "batch_norm",
                                                           "native_batch_norm_backward",
                                                           "native_group_norm_backward",
                                                           "cat",
                                                           "conv2d",
                                                           "convolution_backward",
                                                           "cudnn_batch_norm_backward",
                                                           "copy_",
                                                           "feature_dropout",
                                                           "fill_",
                                                           "gelu",
                                                           "gelu_backward",
                                                           "hardsigmoid",
                                                           "hardsigmoid_backward",
                                                           "hardswish",
                                                           "hardswish_",
                                                           "hardswish_backward",
                                                           "hardtanh",
                                                           "hardtanh_",
                                                           "hardtanh_backward",
                                                           "index_put_",
                                                           "leaky_relu",
                                                           "leaky_relu_",
                                                           "leaky_relu_backward",
                                                           "masked_fill_",
                                                           "max_pool2d",
                                                           "max_pool2d_with_indices_backward",
                                                           "mean",
                                                           "relu6",
                                                           "relu6_",
                                                           "sum",
                                                           "upsample_bilinear2d",
                                                           "upsample_bilinear2d_backward",
                                                           "upsample_nearest2d",
                                                           "upsample_nearest2d_backward",
                                                           "zero_"};
  std::string_view name = op.operator_name().name;
  if (!name.starts_with("aten::")) return false;
  name.remove_prefix(std::string_view("aten::").size());
  // A mask follows the order of memory, which a recomputed block must find unchanged.
  if (name == "dropout") return arguments[1].toDouble() == 0 || !arguments[2].toBool();
  // torch's own channels-last form loses digits when the mean is large. In older releases,
  // its derivative also refuses batched gradients.
  if (name == "group_norm")
    return scope.kernels && (TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 14);
  return listed.contains(name) || (op.hasTag(at::Tag::pointwise) && name != "clone");
}

/// Whether the op's results would be contiguous without Stoker. Gradients have no promised layout.
bool may_stay(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  const runtime::ScopeSettings* scope = runtime::current_scope();
  if (!scope || !scope->channels_last || !ignores_layout(op, arguments, *scope)) return false;
  const bool of_gradients =
      torch::autograd::get_current_graph_task_id() >= 0 && !c10::GradMode::is_enabled();
  bool usual = true;
  for_each_tensor(arguments, [&](const at::Tensor& tensor) {
    // Images of width 1 gain nothing, and their strides fit more than one layout.
    usual = usual && is_plain(tensor) && tensor.dim() <= 4 && !detail::has_tangent(tensor) &&
            (is_marked(tensor) ? tensor.dim() == 4 && tensor.size(3) > 1
                               : of_gradients || is_as_torch_makes_it(tensor));
  });
  return usual;
}

void on_marked_tensor(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/,
                      torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const auto arguments = torch::jit::last(*stack, schema.arguments().size());
  if (const runtime::MarkOwner* owner = runtime::owner_of_offloaded) {
    bool is_owned = false;
    for_each_tensor(arguments,
                    [&](const at::Tensor& tensor) { is_owned = is_owned || owner->owns(tensor); });
    if (is_owned) return owner->run(op, stack);
  }
  const bool stays = may_stay(op, arguments);
  if (!stays) {
    // Strides that are given outright were worked out from the present ones, so those are kept.
    const bool has_strides =
        schema.name() == "aten::as_strided" || schema.name() == "aten::_reshape_alias";
    for_each_tensor(arguments, [&](const at::Tensor& tensor) {
      if (is_marked(tensor)) has_strides ? unmark(tensor) : restore(tensor);
    });
    return op.callBoxed(stack);
  }
  const c10::impl::ExcludeDispatchKeyGuard inside(kMark);
  op.callBoxed(stack);
  if (schema.is_mutable()) return;
  for_each_tensor(torch::jit::last(*stack, schema.returns().size()), mark_if_rearranged);
}

constexpr at::_ops::conv2d::ptr_schema kTorchConv2d = &at::compositeimplicitautograd::conv2d_symint;

Routed<at::Tensor> conv2d(const at::Tensor& input, const at::Tensor& weight,
                          const std::optional<at::Tensor>& bias, c10::SymIntArrayRef stride,
                          c10::SymIntArrayRef padding, c10::SymIntArrayRef dilation,
                          const c10::SymInt& groups) {
  const bool are_alike = is_plain(input) && is_plain(weight) && input.dtype() == weight.dtype() &&
                         input.device().type() == runtime::current_scope()->device &&
                         (input.scalar_type() == at::kFloat || is_half(input));
  if (!are_alike || input.dim() != 4 || input.size(3) < 2 || input.is_contiguous(kChannelsLast) ||
      !is_as_torch_makes_it(input) || !is_as_torch_makes_it(weight) ||
      c10::impl::tls_is_dispatch_key_excluded(kLayoutMark)) {
    return kNothingToDo;
  }
  const at::Tensor last = input.contiguous(kChannelsLast);
  mark(last);
  const c10::impl::ExcludeDispatchKeyGuard inside(kMark);
  at::Tensor output = kTorchConv2d(last, weight, bias, stride, padding, dilation, groups);
  mark_if_rearranged(output);
  return ByTorch{std::move(output), nullptr};
}

bool with_channels_last(const runtime::ScopeSettings& scope) { return scope.channels_last; }

const Route<at::_ops::conv2d, &conv2d, kTorchConv2d, &with_channels_last> kConv2d(On::cpu_and_gpus);

[[maybe_unused]] const int kMarkedTensors = runtime::add_route("marked tensors", [] {
  static auto& library =
      *new torch::Library(torch::Library::IMPL, "_", kLayoutMark, __FILE__, __LINE__);
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&on_marked_tensor>());
});

}  // namespace
}  // namespace stoker::ops
