// Convolutions under autocast. The weight is rounded as it is read, so it needs no 16-bit copy,
// and its gradient is written straight in fp32.

#include "stoker/ops/convolution_autocast.h"

#include <ATen/ops/conv1d_ops.h>
#include <ATen/ops/conv2d_ops.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>

#include "stoker/ops/backward.h"
#include "stoker/ops/channels_last.h"
#include "stoker/ops/front_route.h"

namespace stoker::ops {
namespace {

thread_local bool in_uncast_layer = false;

struct UncastLayer {
  UncastLayer() { in_uncast_layer = true; }
  ~UncastLayer() { in_uncast_layer = false; }
  UncastLayer(const UncastLayer&) = delete;
  UncastLayer& operator=(const UncastLayer&) = delete;
};

/// Calls torch's ops, so that they are routed, counted and given their shortcuts as in any type.
struct NarrowConvolution : torch::autograd::Function<NarrowConvolution> {
  struct Facts {
    c10::SymDimVector no_output_padding() const { return c10::SymDimVector(stride.size(), 0); }

    c10::SymDimVector stride, padding, dilation;
    c10::SymInt groups;
    bool has_bias;
  };

  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight, const std::optional<at::Tensor>& bias,
                            const Facts& facts) {
    // A checkpoint may leave one of its passes to torch, and both must save alike.
    context->save_for_backward(
        {input, hooks_take_saved_tensors() ? weight.to(input.scalar_type()) : weight});
    Note<Facts>::write(context, facts);
    const UncastLayer uncast;
    return at::convolution_symint(input, weight, bias, facts.stride, facts.padding, facts.dilation,
                                  false, facts.no_output_padding(), facts.groups);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const Facts& facts = Note<Facts>::read(context);
    variable_list saved = context->get_saved_variables();
    if (is_half(saved[1])) saved[1] = as_input(widened(saved[1].detach()), 1);
    const auto differentiate = [&](const at::Tensor& weight) -> variable_list {
      const auto [dx, dw, db] = at::convolution_backward_symint(
          gradients[0], saved[0], weight, weight.sym_sizes().slice(0, 1), facts.stride,
          facts.padding, facts.dilation, false, facts.no_output_padding(), facts.groups,
          {context->needs_input_grad(0), context->needs_input_grad(1),
           facts.has_bias && context->needs_input_grad(2)});
      return {dx, dw, db, {}};
    };
    const runtime::ScopeSettings* scope = runtime::current_scope();
    const bool is_routed = scope && scope->kernels && !runtime::is_watched() &&
                           std::ranges::all_of(saved, is_plain_cpu);
    if (!is_routed || needs_torch_ops(gradients[0])) {
      return differentiate(saved[1].to(saved[0].scalar_type()));
    }
    const UncastLayer uncast;
    return differentiate(saved[1]);
  }
};

/// `Dims` is that of a batch.
template <int64_t Dims>
Routed<at::Tensor> convolve_uncast(at::ScalarType type, const at::Tensor& input,
                                   const at::Tensor& weight, const std::optional<at::Tensor>& bias,
                                   c10::SymIntArrayRef stride, c10::SymIntArrayRef padding,
                                   c10::SymIntArrayRef dilation, const c10::SymInt& groups) {
  const bool has_bias = or_undefined(bias).defined();
  if (!is_half(type) || !is_plain_float_or_half(input) || !is_plain_float(weight) ||
      (has_bias && !is_plain_float(*bias)) || input.dim() != Dims || weight.dim() != Dims ||
      weight.is_inference()) {
    return kNothingToDo;
  }
  const NarrowConvolution::Facts facts{c10::SymDimVector(stride), c10::SymDimVector(padding),
                                       c10::SymDimVector(dilation), groups, has_bias};
  const auto apply = [&](const at::Tensor& images) {
    return NarrowConvolution::apply(images, weight, has_bias ? bias : std::nullopt, facts);
  };
  const at::Tensor narrow = input.to(type);
  std::optional<at::Tensor> output = start_channels_last(narrow, weight, apply);
  return ByTorch{output ? std::move(*output) : apply(narrow), nullptr};
}

const FrontRoute<at::_ops::conv1d, BeforeAutocast, &convolve_uncast<3>> kUncastConv1d;
const FrontRoute<at::_ops::conv2d, BeforeAutocast, &convolve_uncast<4>> kUncastConv2d;

}  // namespace

bool layer_is_uncast() { return in_uncast_layer; }

}  // namespace stoker::ops
