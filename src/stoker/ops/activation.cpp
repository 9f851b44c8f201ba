#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>

#include "stoker/kernels/pointwise.h"
#include "stoker/ops/route.h"

namespace stoker::ops {
namespace {

using kernels::Activation;

/// Forward if `gradient` is undefined, else backward.
at::Tensor activate(Isa isa, Activation function, const at::Tensor& input,
                    const at::Tensor& gradient = {}) {
  at::Tensor output =
      gradient.defined() ? new_pointwise_result(gradient, input) : new_pointwise_result(input);
  const at::Tensor x = laid_out_like(input, output);
  const at::Tensor upstream = gradient.defined() ? laid_out_like(gradient, output) : gradient;
  kernels::run(isa, kernels::Activate{function, x.numel(), array_of(x), array_of(upstream),
                                      mutable_array_of(output)});
  return output;
}

bool activation_agrees(Isa isa) {
  // In float64, torch takes its plain loops, where fp32 would have oneDNN generate code.
  const at::Tensor x = runtime::sample({37}).mul_(5);
  const at::Tensor upstream = runtime::sample({37}, 1);
  const at::Tensor wide = x.to(at::kDouble);
  const auto matches = [&](Activation function, const at::Tensor& value, const at::Tensor& slope) {
    return runtime::nearly_equal(activate(isa, function, x), value) &&
           runtime::nearly_equal(activate(isa, function, x, upstream), slope);
  };
  const at::Tensor wide_upstream = upstream.to(at::kDouble);
  return matches(Activation::gelu, at::gelu(wide), at::gelu_backward(wide_upstream, wide)) &&
         matches(Activation::gelu_tanh, at::gelu(wide, "tanh"),
                 at::gelu_backward(wide_upstream, wide, "tanh")) &&
         matches(Activation::silu, at::silu(wide), at::silu_backward(wide_upstream, wide));
}

constinit const runtime::KernelChoice kActivationChoice("activation", &activation_agrees,
                                                        Isa::avx2);

Routed<at::Tensor> route_activation(Activation function, const at::Tensor& input,
                                    const at::Tensor& gradient) {
  if (!plain_and_alike(input, gradient)) return kUnusualTensor;
  if (gradient.defined() && gradient.sizes() != input.sizes()) return kUnusualShape;
  const std::optional<Isa> isa = kActivationChoice.get();
  if (!isa) return kNoKernel;
  return activate(*isa, function, input, gradient);
}

Routed<at::Tensor> route_gelu(const at::Tensor& gradient, const at::Tensor& input,
                              std::string_view approximate) {
  if (approximate != "none" && approximate != "tanh") return Declined{"an unknown approximation"};
  return route_activation(approximate == "tanh" ? Activation::gelu_tanh : Activation::gelu, input,
                          gradient);
}

Routed<at::Tensor> gelu(const at::Tensor& input, std::string_view approximate) {
  return route_gelu({}, input, approximate);
}

Routed<at::Tensor> silu_backward(const at::Tensor& gradient, const at::Tensor& input) {
  return route_activation(Activation::silu, input, gradient);
}

Routed<at::Tensor> silu(const at::Tensor& input) {
  return route_activation(Activation::silu, input, {});
}

const Route<at::_ops::gelu, &gelu> kGelu;
const Route<at::_ops::gelu_backward, &route_gelu> kGeluBackward;
const Route<at::_ops::silu, &silu> kSilu;
const Route<at::_ops::silu_backward, &silu_backward> kSiluBackward;

}  // namespace
}  // namespace stoker::ops
