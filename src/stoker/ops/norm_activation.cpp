// Fuses a norm with the activation after it, which spares reading and writing the tensor between.
//
// A norm takes its statistics, and leaves its output y unwritten until someone reads it. An
// activation that comes first only adds itself to the recipe, and saves the norm's input. Both
// derivatives are left unwritten in turn, so that a convolution can compute each as it reads. Each
// op still has its own autograd node, and whoever reads a tensor gets the same bits.

#include <ATen/TensorOperators.h>
#include <ATen/ops/hardswish.h>
#include <ATen/ops/hardswish_backward.h>
#include <ATen/ops/hardtanh.h>
#include <ATen/ops/hardtanh_backward.h>
#include <ATen/ops/leaky_relu.h>
#include <ATen/ops/leaky_relu_backward.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>
#include <ATen/ops/threshold_backward.h>

#include "stoker/dispatch/intercept.h"
#include "stoker/dispatch/saved_tensors.h"
#include "stoker/kernels/pointwise.h"
#include "stoker/ops/backward.h"
#include "stoker/ops/channel_norm.h"
#include "stoker/ops/channels_last.h"
#include "stoker/ops/layout.h"

namespace stoker::ops {
namespace {

using kernels::Nonlinearity;
using ActivationKind = Nonlinearity::Kind;

at::Tensor torchs_derivative(const Nonlinearity& f, const at::Tensor& gradient,
                             const at::Tensor& y) {
  switch (f.kind) {
    case ActivationKind::relu: return at::threshold_backward(gradient, y, 0);
    case ActivationKind::hardtanh: return at::hardtanh_backward(gradient, y, f.low, f.high);
    case ActivationKind::leaky_relu: return at::leaky_relu_backward(gradient, y, f.slope, false);
    case ActivationKind::hardswish: return at::hardswish_backward(gradient, y);
    default: break;
  }
  if (!c10::GradMode::is_enabled()) return at::silu_backward(gradient, y);
  const at::Tensor gate = y.sigmoid();
  return gradient * gate * (1 + y * (1 - gate));
}

bool norm_activation_agrees(Isa isa) {
  const at::Tensor x = runtime::sample({1, 37, 1, 1}).mul_(5);
  const at::Tensor upstream = runtime::sample(x.sizes(), 1);
  const auto identity = std::make_shared<ChannelNorm>(isa, ChannelGroups::of_batch(x));
  std::ranges::fill(identity->scales, 1);
  // In float64, torch takes its plain loops.
  const at::Tensor wide = x.to(at::kDouble);
  const auto matches = [&](Nonlinearity f, const at::Tensor& expected) {
    const at::Tensor value = new_like(x);
    const at::Tensor slope = new_like(x);
    const NormOutput output(identity, x, f);
    output.write(value);
    NormGradient(output, upstream).write(slope);
    return runtime::nearly_equal(value, expected) &&
           runtime::nearly_equal(slope, torchs_derivative(f, upstream.to(at::kDouble), wide));
  };
  return matches({ActivationKind::relu}, wide.relu()) &&
         matches({ActivationKind::hardtanh, -1, 2}, at::hardtanh(wide, -1, 2)) &&
         matches({.kind = ActivationKind::leaky_relu, .slope = 0.25}, at::leaky_relu(wide, 0.25)) &&
         matches({ActivationKind::hardswish}, at::hardswish(wide)) &&
         matches({ActivationKind::silu}, at::silu(wide));
}

// As for SiLU on its own, which must round alike.
constinit const runtime::KernelChoice kNormActivationChoice("norm with activation",
                                                            &norm_activation_agrees, Isa::avx2);

struct NormActivation : torch::autograd::Function<NormActivation> {
  struct Info {
    std::shared_ptr<const ChannelNorm> norm;
    Nonlinearity activation;
    std::weak_ptr<const Recipe> result;
    /// Of any tensor that torch's op would have saved, which a write through `.data` changes.
    std::shared_ptr<const Exposure> exposure;
  };

  /// Takes `result` by address, as it is no input.
  static at::Tensor forward(AutogradContext* context, const at::Tensor& /*y*/,
                            const at::Tensor* result,
                            const std::shared_ptr<const Exposure>& exposure) {
    const auto recipe = recipe_as<NormOutput>(*result);
    context->save_for_backward({recipe->input});
    SavedInfo<Info>::write(context, {recipe->norm, recipe->activation, recipe, exposure});
    return *result;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const Info& info = SavedInfo<Info>::read(context);
    const at::Tensor& gradient = gradients[0];
    const at::Tensor x = context->get_saved_variables()[0];
    at::Tensor y = info.exposure ? info.exposure->values() : at::Tensor();
    if (y.defined()) return {torchs_derivative(info.activation, gradient, as_input(y, 0)), {}, {}};
    if (needs_torch_ops(gradient) || dispatch::is_under_mode()) {
      y = written(NormOutput(info.norm, x), x);
      return {torchs_derivative(info.activation, gradient, disguised(as_input(y, 0))), {}, {}};
    }
    std::shared_ptr<const ChannelSums> sums = sums_of(gradient);
    const dispatch::NoInterceptGuard inside;
    const auto recipe =
        std::make_shared<NormGradient>(NormOutput(info.norm, x, info.activation),
                                       ingredient(in_format(undisguised(gradient), kChannelsLast)));
    if (sums && sums->were_taken_against(info.result)) recipe->known_sums = std::move(sums);
    return {unwritten(x.sizes(), x.scalar_type(), recipe), {}, {}};
  }
};

bool defer_norm(const BoxedOp& op) {
  if (!kNormActivationChoice.get() || dispatch::has_saved_tensor_hooks()) return false;
  UnwrittenNormGuard output;
  output.moments = sums_of(op.arguments()[0].toTensor());
  if (output.moments && !output.moments->were_taken_against({})) output.moments.reset();
  run_on_stored(op);
  if (output.recipe) postpone(op.results().back().toTensor(), output.recipe);
  return true;
}

/// Nothing for arguments that torch would refuse, or would round to 16 bits first.
std::optional<Nonlinearity> nonlinearity_of(std::string_view name,
                                            c10::ArrayRef<c10::IValue> arguments) {
  if (name.starts_with("aten::relu6")) return Nonlinearity{ActivationKind::hardtanh, 0, 6};
  if (name.starts_with("aten::relu")) return Nonlinearity{ActivationKind::relu};
  if (name.starts_with("aten::hardswish")) return Nonlinearity{ActivationKind::hardswish};
  if (name.starts_with("aten::silu")) return Nonlinearity{ActivationKind::silu};
  const auto number = [&](size_t index) {
    const c10::IValue& value = arguments[index];
    return value.isDouble() || value.isInt() ? static_cast<float>(value.toScalar().toDouble())
                                             : NAN;
  };
  if (name.starts_with("aten::leaky_relu")) {
    if (number(1) >= 0 && number(1) <= 1) {
      return Nonlinearity{.kind = ActivationKind::leaky_relu, .slope = number(1)};
    }
    return std::nullopt;
  }
  const auto is_small_whole = [](float bound) {
    return bound == std::trunc(bound) && std::abs(bound) <= 256;
  };
  if (is_small_whole(number(1)) && is_small_whole(number(2)) && number(1) < number(2)) {
    return Nonlinearity{ActivationKind::hardtanh, number(1), number(2)};
  }
  return std::nullopt;
}

bool activate_norm(const BoxedOp& op) {
  const c10::ArrayRef<c10::IValue> arguments = op.arguments();
  const at::Tensor y = arguments[0].toTensor();
  const auto plain = recipe_as<NormOutput>(y);
  if (!plain || plain->activation.kind != ActivationKind::none ||
      y.is_inference() != c10::InferenceMode::is_enabled())
    return false;
  const std::optional<Nonlinearity> f = nonlinearity_of(op.schema().name(), arguments);
  if (!f || dispatch::has_saved_tensor_hooks()) return false;

  const auto recipe = std::make_shared<NormOutput>(plain->norm, plain->input, *f);
  const at::Tensor result = unwritten(y.sizes(), y.scalar_type(), recipe);
  // torch saves the input of most, or a copy if that is overwritten. Of others it saves the result.
  if (!op.schema().is_mutable()) {
    const auto exposure = exposure_of(f->kind == ActivationKind::relu ? result : y);
    return op.set_results(NormActivation::apply(y, &result, exposure));
  }
  postpone(y, recipe);
  torch::autograd::impl::bump_version(y);
  const bool saves_result =
      f->kind == ActivationKind::relu || f->kind == ActivationKind::leaky_relu;
  if (NormActivation::apply(y, &result, saves_result ? exposure_of(y) : nullptr).grad_fn()) {
    torch::autograd::impl::rebase_history(y, torch::autograd::impl::gradient_edge(result));
  }
  return op.set_results(y);
}

/// `Weight` and `Means` are the places of those among the op's arguments.
template <size_t Weight, size_t Means>
bool differentiate_norm(const BoxedOp& op) {
  const c10::ArrayRef<c10::IValue> arguments = op.arguments();
  const auto recipe = recipe_as<NormGradient>(arguments[0].toTensor());
  if (!recipe || recipe->is_of_input() || c10::GradMode::is_enabled()) return false;
  const NormOutput& y = recipe->output;
  // A gradient may be passed on to another norm than its own.
  const auto is_same = [&](size_t index, const at::Tensor& own) {
    return arguments[index].isTensor() && arguments[index].toTensor().defined() &&
           undisguised(arguments[index].toTensor()).const_data_ptr() == own.const_data_ptr();
  };
  const at::Tensor weight = or_undefined(arguments[Weight].toOptional<at::Tensor>());
  if (!is_same(Means, y.norm->means) || !is_same(1, y.input) ||
      !is_absent_or_vector(weight, y.input.size(1))) {
    return false;
  }
  const auto through = std::make_shared<NormGradient>(*recipe);
  const auto [dw, db] = through->pass_through_norm(weight);
  const auto wanted = arguments.back().to<std::array<bool, 3>>();
  return op.set_results(
      wanted[0] ? unwritten(y.input.sizes(), y.input.scalar_type(), through) : at::Tensor(),
      wanted[1] ? dw : at::Tensor(), wanted[2] ? db : at::Tensor());
}

/// So that SiLU in place rounds as it does when fused with a norm.
at::Tensor& silu_in_place(c10::DispatchKeySet keys, at::Tensor& x) {
  const dispatch::ScopeSettings* scope = dispatch::current_scope();
  const bool suits = scope && scope->kernels && is_plain_float_or_half(x) && x.dim() == 4 &&
                     x.is_non_overlapping_and_dense();
  const std::optional<Isa> isa = suits ? kNormActivationChoice.get() : std::nullopt;
  if (!isa) return at::_ops::silu_::redispatch(keys & dispatch::kBackends, x);
  const kernels::MutableArray values = mutable_array_of(x);
  kernels::run(*isa, kernels::Activate{kernels::Activation::silu, x.numel(), values, {}, values});
  return x;
}

const RawRoute<at::_ops::silu_, &silu_in_place> kSiluInPlace;

const Shortcut kDeferredNorms({"batch_norm", "group_norm"}, &defer_norm);
const Shortcut kNormActivations({"relu", "relu_", "relu6", "relu6_", "hardtanh", "hardtanh_",
                                 "leaky_relu", "leaky_relu_", "hardswish", "hardswish_", "silu",
                                 "silu_"},
                                &activate_norm, "norm_activation");
const Shortcut kActivatedBatchNorm({"native_batch_norm_backward"}, &differentiate_norm<2, 5>,
                                   "native_batch_norm_backward");
const Shortcut kActivatedGroupNorm({"native_group_norm_backward"}, &differentiate_norm<4, 2>,
                                   "native_group_norm_backward");

}  // namespace
}  // namespace stoker::ops
