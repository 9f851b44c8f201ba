// Channels-last activations that a model cannot tell from ordinary ones.
//
// In a channels-last scope, a convolution's input is copied to that layout, and its output is
// disguised as contiguous. Every later op on it comes here first. Ops that are known to be
// indifferent to layout run on the memory as it is, and their results are disguised in turn. Before
// any other op, `view` among them, the memory is put in order. A disguised tensor thus never has
// views, which is what makes changing its memory safe.

#include "stoker/ops/channels_last.h"

#include <ATen/Parallel.h>
#include <ATen/ops/conv2d.h>
#include <ATen/ops/conv2d_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/conv_transpose2d.h>
#include <ATen/ops/conv_transpose2d_compositeimplicitautograd_dispatch.h>
#include <c10/util/SmallVector.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>
#include <torch/version.h>

#include <algorithm>
#include <string_view>
#include <unordered_map>
#include <unordered_set>

#include "stoker/dispatch/graph.h"
#include "stoker/ops/layout.h"
#include "stoker/ops/route.h"
#include "stoker/runtime/cuda.h"

namespace stoker::ops {
namespace {

using dispatch::for_each_tensor;
using dispatch::is_intercepted;

bool is_plain(const at::Tensor& tensor) {
  return is_plain_cpu(tensor) || runtime::is_plain_gpu(tensor);
}

bool is_as_torch_makes_it(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && tensor.is_contiguous() &&
         tensor.suggest_memory_format() == at::MemoryFormat::Contiguous;
}

at::Tensor as_torch_makes_it(const at::Tensor& result) {
  if (is_as_torch_makes_it(result)) return result;
  return result.is_contiguous() ? with_strides_of(at::MemoryFormat::Contiguous, result)
                                : disguised(result);
}

/// Empty for an op that is not ATen's.
std::string_view aten_name(const BoxedOp& op) {
  constexpr std::string_view kPrefix = "aten::";
  const std::string_view name = op.schema().name();
  return name.starts_with(kPrefix) ? name.substr(kPrefix.size()) : std::string_view();
}

bool ignores_layout(const BoxedOp& op, c10::ArrayRef<c10::IValue> arguments,
                    const dispatch::ScopeSettings& scope) {
  // Beside the ops that torch itself calls pointwise.
  static const std::unordered_set<std::string_view> listed{"adaptive_avg_pool2d",
                                                           "_adaptive_avg_pool2d_backward",
                                                           "avg_pool2d",
                                                           "avg_pool2d_backward",
                                                           "batch_norm",
                                                           "native_batch_norm_backward",
                                                           "cat",
                                                           "conv2d",
                                                           "conv_transpose2d",
                                                           "convolution_backward",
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
  const std::string_view name = aten_name(op);
  if (name.empty()) return false;
  // A mask follows the order of memory, which a recomputed block must find unchanged.
  if (name == "dropout") return arguments[1].toDouble() == 0 || !arguments[2].toBool();
  // Its gradient must be in the layout of its input.
  if (name == "cudnn_batch_norm_backward") return is_intercepted(arguments[0].toTensor());
  // torch's own channels-last form loses digits when the mean is large. In older releases,
  // its derivative also refuses batched gradients.
  constexpr bool kIsOlder = TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 14;
  if (name == "group_norm") return scope.kernels && !kIsOlder;
  // There, too, the kernel takes its gradient to be in the layout of its input.
  if (name == "native_group_norm_backward") {
    return !kIsOlder || is_intercepted(arguments[1].toTensor());
  }
  return listed.contains(name) || (op.is_pointwise() && name != "clone");
}

/// Whether the op's results would be contiguous without Stoker. Gradients have no promised layout.
bool may_stay(const BoxedOp& op, c10::ArrayRef<c10::IValue> arguments) {
  const dispatch::ScopeSettings* scope = dispatch::current_scope();
  if (!scope || !scope->channels_last || !ignores_layout(op, arguments, *scope) ||
      dispatch::is_under_mode() ||
      std::ranges::any_of(op.schema().arguments(), &c10::Argument::is_out)) {
    return false;
  }
  const bool of_gradients = dispatch::is_in_derivative();
  bool usual = true;
  for_each_tensor(arguments, [&](const at::Tensor& tensor) {
    // Images of width 1 gain nothing, and their strides fit more than one layout. A leaf's gradient
    // would not reach it through an alias.
    usual = usual && is_plain(tensor) && tensor.dim() <= 4 && !dispatch::has_tangent(tensor) &&
            (is_intercepted(tensor) ? tensor.dim() == 4 && tensor.size(3) > 1 &&
                                          !(tensor.requires_grad() && tensor.is_leaf())
                                    : of_gradients || is_as_torch_makes_it(tensor));
  });
  return usual;
}

/// A derivative that reads only its op's result, as ReLU's does, may meet no intercepted tensor.
/// Its gradient would then reach hooks and custom functions channels-last.
struct DisguiseGradients final : torch::autograd::FunctionPostHook {
  using Tensors = torch::autograd::variable_list;

  Tensors operator()(const Tensors& gradients, const Tensors& /*upstream*/) override {
    Tensors seen = gradients;
    for (at::Tensor& gradient : seen) {
      if (is_plain(gradient) && !is_intercepted(gradient) && !dispatch::has_tangent(gradient) &&
          gradient.is_contiguous(kChannelsLast) && !gradient.is_contiguous()) {
        gradient = disguised(gradient);
      }
    }
    return seen;
  }

  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs& /*unused*/) const override {}
};

struct ListedShortcut {
  Shortcut::Attempt attempt;
  int route;  ///< For the tally, or -1.
};

std::unordered_map<std::string_view, ListedShortcut>& shortcuts() {
  static std::unordered_map<std::string_view, ListedShortcut> listed;
  return listed;
}

bool took_shortcut(const BoxedOp& op) {
  const dispatch::ScopeSettings& scope = *dispatch::current_scope();
  if (!scope.kernels || scope.device != c10::kCPU) return false;
  const auto found = shortcuts().find(aten_name(op));
  if (found == shortcuts().end() || !found->second.attempt(op)) return false;
  if (scope.tally && found->second.route >= 0) scope.tally->count_taken(found->second.route);
  return true;
}

/// As cuDNN's derivatives do of every gradient. A plain copy serves, and the disguise may last.
bool asks_for_channels_last(const c10::FunctionSchema& op, c10::ArrayRef<c10::IValue> arguments) {
  if (op.name() != "aten::contiguous" || dispatch::is_under_mode()) return false;
  const at::Tensor& tensor = arguments[0].toTensor();
  return arguments[1].toMemoryFormat() == kChannelsLast && is_disguised(tensor) &&
         tensor.dim() == 4 && !tensor.requires_grad() && !dispatch::has_tangent(tensor);
}

void on_channels_last_tensor(const BoxedOp& op) {
  const c10::FunctionSchema& schema = op.schema();
  const c10::ArrayRef<c10::IValue> arguments = op.arguments();
  for_each_tensor(arguments, dispatch::end_broken_disguise);
  // A kernel's worker threads are not under their caller's NoInterceptGuard. What it was given has
  // true strides, and must not change its layout while the other workers read it.
  if (at::in_parallel_region()) {
    for_each_tensor(arguments, [](const at::Tensor& tensor) {
      if (is_disguised(tensor)) dispatch::put_in_order(tensor);
    });
    const dispatch::NoInterceptGuard inside;
    return op.run();
  }
  if (may_stay(op, arguments)) {
    if (!took_shortcut(op)) run_on_stored(op);
    return;
  }
  if (asks_for_channels_last(schema, arguments)) {
    const dispatch::NoInterceptGuard inside;
    op.set_results(undisguised(arguments[0].toTensor()).clone(kChannelsLast));
    return;
  }
  // A derivative works such strides out from those of the tensor that it saved.
  const bool has_strides =
      schema.name() == "aten::as_strided" || schema.name() == "aten::_reshape_alias";
  for_each_tensor(arguments, [&](const at::Tensor& tensor) {
    if (!is_intercepted(tensor)) return;
    has_strides && !is_disguised(tensor) ? dispatch::stop_intercepting(tensor)
                                         : dispatch::put_in_order(tensor);
  });
  op.run();
}

constexpr at::_ops::conv2d::ptr_schema kTorchConv2d = &at::compositeimplicitautograd::conv2d_symint;
constexpr at::_ops::conv_transpose2d_input::ptr_schema kTorchConvTranspose2d =
    &at::compositeimplicitautograd::conv_transpose2d_symint;

Routed<at::Tensor> on_channels_last(const at::Tensor& input, const at::Tensor& weight,
                                    const auto& convolve) {
  if (input.dtype() != weight.dtype()) return kNothingToDo;
  std::optional<at::Tensor> output = start_channels_last(input, weight, convolve);
  if (!output) return kNothingToDo;
  return ByTorch{std::move(*output), nullptr};
}

Routed<at::Tensor> conv2d(const at::Tensor& input, const at::Tensor& weight,
                          const std::optional<at::Tensor>& bias, c10::SymIntArrayRef stride,
                          c10::SymIntArrayRef padding, c10::SymIntArrayRef dilation,
                          const c10::SymInt& groups) {
  return on_channels_last(input, weight, [&](const at::Tensor& last) {
    return kTorchConv2d(last, weight, bias, stride, padding, dilation, groups);
  });
}

Routed<at::Tensor> conv_transpose2d(const at::Tensor& input, const at::Tensor& weight,
                                    const std::optional<at::Tensor>& bias,
                                    c10::SymIntArrayRef stride, c10::SymIntArrayRef padding,
                                    c10::SymIntArrayRef output_padding, const c10::SymInt& groups,
                                    c10::SymIntArrayRef dilation) {
  return on_channels_last(input, weight, [&](const at::Tensor& last) {
    return kTorchConvTranspose2d(last, weight, bias, stride, padding, output_padding, groups,
                                 dilation);
  });
}

bool with_channels_last(const dispatch::ScopeSettings& scope) { return scope.channels_last; }

const Route<at::_ops::conv2d, &conv2d, kTorchConv2d, &with_channels_last> kConv2d(On::cpu_and_gpus);
const Route<at::_ops::conv_transpose2d_input, &conv_transpose2d, kTorchConvTranspose2d,
            &with_channels_last>
    kConvTranspose2d;

[[maybe_unused]] const int kInterception = dispatch::add_route("intercepted tensors", [] {
  dispatch::copy_in_format = &in_format;
  dispatch::install_interception(&on_channels_last_tensor);
});

}  // namespace

/// The op is given aliases, so what it saves for backward keeps its layout whatever comes later.
void run_on_stored(const BoxedOp& op, bool keeps_recipes) {
  struct Alias {
    at::Tensor seen, stored;
  };
  c10::SmallVector<Alias, 4> aliases;
  const auto stored = [&](const at::Tensor& tensor) {
    if (!is_disguised(tensor) || (keeps_recipes && recipe_of(tensor))) return tensor;
    for (const Alias& alias : aliases) {
      if (alias.seen.is_same(tensor)) return alias.stored;
    }
    return aliases.emplace_back(Alias{tensor, undisguised(tensor)}).stored;
  };
  const c10::FunctionSchema& schema = op.schema();
  const auto seen = [&](const at::Tensor& result) {
    for (const Alias& alias : aliases) {
      if (!alias.stored.is_same(result)) continue;
      if (result.grad_fn() != alias.seen.grad_fn()) {
        torch::autograd::impl::rebase_history(alias.seen,
                                              torch::autograd::impl::gradient_edge(result));
      }
      return alias.seen;
    }
    if (schema.is_mutable() || is_as_torch_makes_it(result)) return result;
    if (result.grad_fn() && op.is_pointwise()) {
      result.grad_fn()->add_post_hook(std::make_unique<DisguiseGradients>());
    }
    return as_torch_makes_it(result);
  };

  const dispatch::NoInterceptGuard inside;
  for (c10::IValue& argument : op.arguments()) dispatch::replace_tensors(argument, stored);
  op.run();
  for (c10::IValue& result : op.results()) dispatch::replace_tensors(result, seen);
}

std::optional<at::Tensor> start_channels_last(
    const at::Tensor& input, const at::Tensor& weight,
    c10::function_ref<at::Tensor(const at::Tensor&)> convolve) {
  const dispatch::ScopeSettings& scope = *dispatch::current_scope();
  const bool are_usual = is_plain(input) && is_plain(weight) &&
                         input.device().type() == scope.device &&
                         (input.scalar_type() == at::kFloat || is_half(input));
  if (!scope.channels_last || !are_usual || input.dim() != 4 || input.size(3) < 2 ||
      input.is_contiguous(kChannelsLast) || !is_as_torch_makes_it(input) ||
      !is_as_torch_makes_it(weight) || dispatch::NoInterceptGuard::is_active()) {
    return std::nullopt;
  }
  const at::Tensor last = input.contiguous(kChannelsLast);
  dispatch::start_intercepting(last);
  const dispatch::NoInterceptGuard inside;
  return as_torch_makes_it(convolve(last));
}

Shortcut::Shortcut(std::initializer_list<std::string_view> ops, Attempt attempt,
                   std::string_view counted_as) noexcept {
  const int route = counted_as.empty() ? -1 : dispatch::add_route(counted_as, [] {});
  for (const std::string_view op : ops) shortcuts().emplace(op, ListedShortcut{attempt, route});
}

}  // namespace stoker::ops
