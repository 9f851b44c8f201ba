// Two-dimensional convolution and its backward, by Stoker's methods where they win. Any 16-bit
// convolution that the CPU has no instructions for is widened, and comes here again as fp32.

#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>

#include "stoker/ops/convolution_methods.h"
#include "stoker/ops/layout.h"
#include "stoker/ops/route.h"

namespace stoker::ops {
namespace {

using kernels::Pass;
using Ints = c10::SymIntArrayRef;

constexpr c10::DispatchKeySet kCpu(c10::DispatchKey::CPU);
constexpr c10::DispatchKeySet kRouted({c10::DispatchKey::BackendSelect, c10::DispatchKey::CPU});
constexpr const char* kByTorch = "torch is faster for the shape, or more exact for the values";

bool is_images(const at::Tensor& tensor) {
  return is_plain_float(tensor) && tensor.dim() == 4 && tensor.numel() > 0;
}

/// oneDNN's grouped convolutions are slower in 16 bits than in fp32.
bool is_native(const at::Tensor& input, const c10::SymInt& groups) {
  return groups == 1 && runtime::has_native_products(input.scalar_type());
}

/// The layout that torch gives a convolution's results.
at::MemoryFormat result_format(const at::Tensor& input, const at::Tensor& weight) {
  return weight.suggest_memory_format() == kChannelsLast ? kChannelsLast
                                                         : input.suggest_memory_format();
}

/// Whether torch's op would begin by making the weight channels-last, which `in_format` does
/// faster.
bool rearranges_weight(const at::Tensor& input, const at::Tensor& weight) {
  return input.suggest_memory_format() == kChannelsLast && weight.is_contiguous() &&
         !weight.is_contiguous(kChannelsLast);
}

/// Nothing unless the arguments make a valid, ordinary convolution.
std::optional<kernels::ConvolutionShape> shape_of(const at::Tensor& input, const at::Tensor& weight,
                                                  Ints stride, Ints padding, Ints dilation,
                                                  bool transposed, int64_t groups) {
  if (transposed || groups < 1 || input.size(1) != weight.size(1) * groups) {
    return std::nullopt;
  }
  for (const Ints values : {stride, padding, dilation}) {
    if (values.empty() || values.size() > 2) return std::nullopt;
  }
  kernels::ConvolutionShape shape{input.size(0), input.size(1), weight.size(0)};
  for (const int64_t dim : {2, 3}) {
    const auto of = [&](Ints values) {
      return (dim == 2 ? values.front() : values.back()).expect_int();
    };
    kernels::Axis& axis = dim == 2 ? shape.y : shape.x;
    axis = {input.size(dim), 0, weight.size(dim), of(stride), of(padding), of(dilation)};
    const int64_t room = axis.input + 2 * axis.padding - axis.dilation * (axis.kernel - 1) - 1;
    if (axis.stride < 1 || axis.dilation < 1 || axis.padding < 0 || room < 0) return std::nullopt;
    axis.output = room / axis.stride + 1;
  }
  return shape;
}

Routed<at::Tensor> convolution(const at::Tensor& input, const at::Tensor& weight,
                               const std::optional<at::Tensor>& given_bias, Ints stride,
                               Ints padding, Ints dilation, bool transposed, Ints output_padding,
                               const c10::SymInt& groups) {
  if (is_half(input) && plain_and_alike(input, weight, or_undefined(given_bias))) {
    if (is_native(input, groups)) return kNative;
    const at::Tensor output = at::_ops::convolution::redispatch(
        kRouted, widened(input), widened(weight), widened(or_undefined(given_bias)), stride,
        padding, dilation, transposed, output_padding, groups);
    return ByTorch{output.to(input.scalar_type()), nullptr};
  }
  if (!is_images(input) || !is_images(weight)) return Declined{"not a 2-D fp32 convolution"};
  const at::MemoryFormat format = result_format(input, weight);
  const at::Tensor bias = or_undefined(given_bias);
  const auto shape =
      shape_of(input, weight, stride, padding, dilation, transposed, groups.expect_int());
  if (shape && has_method(*shape, groups.expect_int()) &&
      is_absent_or_vector(bias, weight.size(0)) && (!bias.defined() || bias.dim() == 1)) {
    if (const auto output = convolve(Pass::output, *shape, groups.expect_int(),
                                     {in_format(input, kChannelsLast), weight, bias})) {
      return with_strides_of(format, in_format(*output, format));
    }
  }
  if (!rearranges_weight(input, weight)) return Declined{kByTorch};
  return ByTorch{at::_ops::convolution::redispatch(kCpu, input, in_format(weight, kChannelsLast),
                                                   given_bias, stride, padding, dilation,
                                                   transposed, output_padding, groups),
                 kByTorch};
}

Routed<Three> convolution_backward(const at::Tensor& gradient, const at::Tensor& input,
                                   const at::Tensor& weight, at::OptionalSymIntArrayRef bias_sizes,
                                   Ints stride, Ints padding, Ints dilation, bool transposed,
                                   Ints output_padding, const c10::SymInt& groups,
                                   std::array<bool, 3> wanted) {
  if (is_half(input) && plain_and_alike(input, weight, gradient)) {
    if (is_native(input, groups)) return kNative;
    const auto [dx, dw, db] = at::_ops::convolution_backward::redispatch(
        kRouted, widened(gradient), widened(input), widened(weight), bias_sizes, stride, padding,
        dilation, transposed, output_padding, groups, wanted);
    const auto narrowed = [&](const at::Tensor& result) {
      return result.defined() ? result.to(input.scalar_type()) : result;
    };
    return ByTorch{Three{narrowed(dx), narrowed(dw), narrowed(db)}, nullptr};
  }
  if (!is_images(gradient) || !is_images(input) || !is_images(weight)) {
    return Declined{"not a 2-D fp32 convolution"};
  }
  const at::MemoryFormat format = result_format(input, weight);
  const auto shape =
      shape_of(input, weight, stride, padding, dilation, transposed, groups.expect_int());
  // Autograd would otherwise copy the gradient into the weight's layout, more slowly.
  const auto like_weight = [&](const at::Tensor& dw) {
    return dw.defined() ? in_format(dw, weight.suggest_memory_format()) : dw;
  };
  if (shape && has_method(*shape, groups.expect_int()) &&
      gradient.sizes() == at::IntArrayRef{shape->samples, shape->output_channels, shape->y.output,
                                          shape->x.output}) {
    const ConvolutionTensors tensors{
        in_format(input, kChannelsLast), weight, {}, in_format(gradient, kChannelsLast)};
    const auto run = [&](bool is_wanted, Pass pass) {
      return is_wanted ? convolve(pass, *shape, groups.expect_int(), tensors) : at::Tensor();
    };
    const auto dx = run(wanted[0], Pass::input_gradient);
    if (const auto dw = dx ? run(wanted[1], Pass::weight_gradient) : std::nullopt; dx && dw) {
      return Three{wanted[0] ? with_strides_of(format, in_format(*dx, format)) : *dx,
                   like_weight(*dw),
                   wanted[2] ? tensors.output_gradient.sum({0, 2, 3}) : at::Tensor()};
    }
  }
  if (!rearranges_weight(input, weight)) return Declined{kByTorch};
  const auto [dx, dw, db] = at::_ops::convolution_backward::redispatch(
      kCpu, gradient, input, in_format(weight, kChannelsLast), bias_sizes, stride, padding,
      dilation, transposed, output_padding, groups, wanted);
  return ByTorch{Three{dx, like_weight(dw), db}, kByTorch};
}

const Route<at::_ops::convolution, &convolution> kConvolution;
const Route<at::_ops::convolution_backward, &convolution_backward> kConvolutionBackward;

}  // namespace
}  // namespace stoker::ops
