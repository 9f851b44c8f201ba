// Convolutions under autocast, whose weight's and bias's gradients are written straight in fp32.

#include <ATen/ops/conv1d_ops.h>
#include <ATen/ops/conv2d_ops.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>
#include <c10/util/ScopeExit.h>

#include "stoker/ops/backward.h"
#include "stoker/ops/channels_last.h"
#include "stoker/ops/convolution_methods.h"
#include "stoker/ops/route.h"

namespace stoker::ops {
namespace {

thread_local bool in_cast_layer = false;

/// Calls torch's ops, so that they are routed, counted and given their shortcuts as in any type.
struct AutocastConvolution : torch::autograd::Function<AutocastConvolution> {
  struct Info {
    c10::SymDimVector no_output_padding() const { return c10::SymDimVector(stride.size(), 0); }

    c10::SymDimVector stride, padding, dilation;
    c10::SymInt groups;
    bool has_bias;
  };

  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight, const Optional& bias, const Info& info) {
    // The copy is what torch saves too, so the weight may change before the backward pass.
    const at::Tensor filters = weight.to(input.scalar_type());
    context->save_for_backward({input, filters});
    context->set_materialize_grads(false);
    SavedInfo<Info>::write(context, info);
    return at::convolution_symint(input, filters, bias ? bias->to(input.scalar_type()) : bias,
                                  info.stride, info.padding, info.dilation, false,
                                  info.no_output_padding(), info.groups);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    if (!gradients[0].defined()) return variable_list(4);
    const Info& info = SavedInfo<Info>::read(context);
    const variable_list saved = context->get_saved_variables();
    const auto differentiate = [&](const at::Tensor& weight) -> variable_list {
      const auto [dx, dw, db] = at::convolution_backward_symint(
          gradients[0], saved[0], weight, weight.sym_sizes().slice(0, 1), info.stride, info.padding,
          info.dilation, false, info.no_output_padding(), info.groups,
          {context->needs_input_grad(0), context->needs_input_grad(1),
           info.has_bias && context->needs_input_grad(2)});
      return {dx, dw, db, {}};
    };
    const dispatch::ScopeSettings* scope = dispatch::current_scope();
    const bool is_routed = scope && scope->kernels && !dispatch::is_under_mode() &&
                           std::ranges::all_of(saved, is_plain_cpu);
    if (!is_routed || needs_torch_ops(gradients[0])) {
      return differentiate(as_input(widened(saved[1].detach()), 1).to(saved[0].scalar_type()));
    }
    in_cast_layer = true;
    const auto leave = c10::make_scope_exit([] { in_cast_layer = false; });
    return differentiate(saved[1]);
  }
};

/// `Dims` is that of a batch.
template <int64_t Dims>
Routed<at::Tensor> convolve_in_autocast(at::ScalarType type, const at::Tensor& input,
                                        const at::Tensor& weight, const Optional& bias,
                                        c10::SymIntArrayRef stride, c10::SymIntArrayRef padding,
                                        c10::SymIntArrayRef dilation, const c10::SymInt& groups) {
  const bool has_bias = or_undefined(bias).defined();
  if (!is_half(type) || !is_plain_float_or_half(input) || !is_plain_float(weight) ||
      (has_bias && !is_plain_float(or_undefined(bias))) || input.dim() != Dims ||
      weight.dim() != Dims) {
    return kNothingToDo;
  }
  const AutocastConvolution::Info info{c10::SymDimVector(stride), c10::SymDimVector(padding),
                                       c10::SymDimVector(dilation), groups, has_bias};
  const auto apply = [&](const at::Tensor& images) {
    return AutocastConvolution::apply(images, weight, has_bias ? bias : std::nullopt, info);
  };
  const at::Tensor rounded = input.to(type);
  std::optional<at::Tensor> output = start_channels_last(rounded, weight, apply);
  return ByTorch{output ? std::move(*output) : apply(rounded), nullptr};
}

const FrontRoute<at::_ops::conv1d, BeforeAutocast, &convolve_in_autocast<3>> kAutocastConv1d;
const FrontRoute<at::_ops::conv2d, BeforeAutocast, &convolve_in_autocast<4>> kAutocastConv2d;

}  // namespace

bool has_cast_weights() { return in_cast_layer; }

}  // namespace stoker::ops
