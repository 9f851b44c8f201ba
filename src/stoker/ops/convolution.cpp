// Convolution and its backward, by Stoker's methods where they win. Those know only ordinary
// convolutions of images: a sequence is an image of one row, and a transposed convolution is the
// derivative of an ordinary one. Any 16-bit convolution that the CPU has no instructions for is
// widened, and comes here again as fp32.

#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>

#include "stoker/ops/channel_gate.h"
#include "stoker/ops/channels_last.h"
#include "stoker/ops/convolution_methods.h"
#include "stoker/ops/disguise.h"
#include "stoker/ops/layout.h"
#include "stoker/ops/route.h"
#include "stoker/runtime/autocast.h"

namespace stoker::ops {
namespace {

using Ints = c10::SymIntArrayRef;

constexpr c10::DispatchKeySet kCpu(c10::DispatchKey::CPU);
constexpr c10::DispatchKeySet kRouted({c10::DispatchKey::BackendSelect, c10::DispatchKey::CPU});
constexpr const char* kByTorch = "torch is faster for the shape, or more exact for the values";
constexpr Declined kNotImages{"not a 1-D or 2-D fp32 convolution"};

bool are_images_or_sequences(const at::Tensor& first, const auto&... others) {
  return (first.dim() == 3 || first.dim() == 4) && plain_floats(first, others...) &&
         first.numel() > 0 && ((others.dim() == first.dim() && others.numel() > 0) && ...);
}

/// oneDNN's grouped convolutions are slower in 16 bits than in fp32.
bool is_native(const at::Tensor& input, const c10::SymInt& groups) {
  return groups == 1 && runtime::is_native_in_torch(input.scalar_type());
}

/// Whether torch's op would begin by making the weight channels-last, which `in_format` does
/// faster.
bool rearranges_weight(const at::Tensor& input, const at::Tensor& weight) {
  return input.suggest_memory_format() == kChannelsLast && weight.is_contiguous() &&
         !weight.is_contiguous(kChannelsLast);
}

/// Autograd would otherwise copy the gradient into the weight's layout, more slowly.
at::Tensor laid_out_for(const at::Tensor& weight, const at::Tensor& gradient) {
  return gradient.defined() ? in_format(gradient, weight.suggest_memory_format()) : gradient;
}

at::Tensor as_images(const at::Tensor& tensor) {
  return tensor.dim() == 3 ? tensor.unsqueeze(2) : tensor;
}

/// A call, as the ordinary convolution of images that serves it.
class ConvolutionCall {
 public:
  /// Nothing unless the arguments are valid and one of Stoker's methods suits them.
  static std::optional<ConvolutionCall> of(const at::Tensor& input, const at::Tensor& weight,
                                           Ints stride, Ints padding, Ints dilation,
                                           bool transposed, Ints output_padding, int64_t groups) {
    const bool is_sequence = input.dim() == 3;
    if (groups < 1 || (groups > 1 && transposed) ||
        input.size(1) != (transposed ? weight.size(0) : weight.size(1) * groups)) {
      return std::nullopt;
    }
    for (const Ints values : {stride, padding, dilation, output_padding}) {
      if (values.empty() || std::ssize(values) > input.dim() - 2) return std::nullopt;
    }
    kernels::ConvolutionShape shape{
        input.size(0), weight.size(1) * groups, weight.size(0), {.input = 1, .output = 1}};
    for (int64_t dim = is_sequence ? -1 : -2; dim < 0; ++dim) {
      const auto of = [&](Ints values) {
        return (dim == -2 ? values.front() : values.back()).expect_int();
      };
      kernels::Axis& axis = dim == -2 ? shape.y : shape.x;
      axis = {input.size(dim), 0, weight.size(dim), of(stride), of(padding), of(dilation)};
      const int64_t extra = of(output_padding);
      if (axis.stride < 1 || axis.dilation < 1 || axis.padding < 0 || extra < 0 ||
          extra >= axis.stride) {
        return std::nullopt;
      }
      const int64_t reach = axis.dilation * (axis.kernel - 1) + 1 - 2 * axis.padding;
      if (transposed) axis.input = (axis.input - 1) * axis.stride + reach + extra;
      if (axis.input < std::max<int64_t>(reach, 1)) return std::nullopt;
      axis.output = (axis.input - reach) / axis.stride + 1;
    }
    if (!(is_sequence ? has_sequence_method : has_method)(shape, groups)) return std::nullopt;
    return ConvolutionCall(shape, groups, transposed, input, weight);
  }

  std::optional<at::Tensor> forward(const at::Tensor& bias) const {
    if (bias.defined() && (bias.dim() != 1 || !is_absent_or_vector(bias, output_sizes()[1]))) {
      return std::nullopt;
    }
    if (!transposed_) {
      const auto made = run({for_method(input_), weight_, bias}, {.output = true});
      return made ? std::optional(as_result(made->output)) : std::nullopt;
    }
    const auto made = run({{}, weight_, {}, for_method(input_)}, {.input_gradient = true});
    if (!made) return std::nullopt;
    if (bias.defined()) made->input_gradient.add_(bias.view({-1, 1, 1}));
    return as_result(made->input_gradient);
  }

  std::optional<Three> backward(const at::Tensor& gradient, std::array<bool, 3> wanted) const {
    if (as_images(gradient).sizes() != at::IntArrayRef(output_sizes())) return std::nullopt;
    // A bias's gradient needs the output's to be written.
    const at::Tensor upstream =
        for_method(wanted[2] ? undisguised(as_images(gradient)) : as_images(gradient));
    const at::Tensor input = wanted[1] ? for_method(input_) : at::Tensor();
    const auto made = transposed_
                          ? run({upstream, weight_, {}, input}, {wanted[0], false, wanted[1]})
                          : run({input, weight_, {}, upstream}, {false, wanted[0], wanted[1]});
    if (!made) return std::nullopt;
    Three results;
    auto& [dx, dw, db] = results;
    if (wanted[0]) dx = as_result(transposed_ ? made->output : made->input_gradient);
    if (wanted[1]) dw = as_given(laid_out_for(weight_, made->weight_gradient));
    if (wanted[2]) db = is_sequence_ ? upstream.sum({0, 2, 3}) : sum_over_pixels(upstream);
    return results;
  }

 private:
  ConvolutionCall(const kernels::ConvolutionShape& shape, int64_t groups, bool transposed,
                  const at::Tensor& input, const at::Tensor& weight)
      : shape_(shape),
        groups_(groups),
        transposed_(transposed),
        is_sequence_(input.dim() == 3),
        input_(as_images(input)),
        weight_(as_images(weight)) {}

  at::Tensor for_method(const at::Tensor& images) const {
    if (is_sequence_) return images.contiguous();
    return is_disguised(images) ? images : in_format(images, kChannelsLast);
  }

  std::optional<ConvolutionResults<at::Tensor>> run(const ConvolutionTensors& tensors,
                                                    ConvolutionResults<bool> wanted) const {
    return (is_sequence_ ? convolve_sequences : convolve)(shape_, groups_, tensors, wanted);
  }

  std::array<int64_t, 4> output_sizes() const {
    const auto& [samples, inputs, outputs, y, x] = shape_;
    return transposed_ ? std::array{samples, inputs, y.input, x.input}
                       : std::array{samples, outputs, y.output, x.output};
  }

  /// A new tensor with as many dimensions as the op's own.
  at::Tensor as_given(const at::Tensor& images) const {
    return is_sequence_ ? images.squeeze_(2) : images;
  }

  /// In the layout that torch gives it. torch makes a sequence contiguous first.
  at::Tensor as_result(const at::Tensor& images) const {
    const bool is_last = is_disguised(input_) || weight_.suggest_memory_format() == kChannelsLast ||
                         (!is_sequence_ && input_.suggest_memory_format() == kChannelsLast);
    const at::MemoryFormat format = is_last ? kChannelsLast : at::MemoryFormat::Contiguous;
    return as_given(with_strides_of(format, in_format(images, format)));
  }

  kernels::ConvolutionShape shape_;
  int64_t groups_;
  bool transposed_, is_sequence_;
  at::Tensor input_, weight_;
};

Routed<at::Tensor> convolution(const at::Tensor& input, const at::Tensor& weight,
                               const std::optional<at::Tensor>& bias, Ints stride, Ints padding,
                               Ints dilation, bool transposed, Ints output_padding,
                               const c10::SymInt& groups) {
  if (is_half(input) && plain_and_alike(input, weight, or_undefined(bias))) {
    if (is_native(input, groups)) return kNative;
    const at::Tensor output = at::_ops::convolution::redispatch(
        kRouted, widened(input), widened(weight), widened(or_undefined(bias)), stride, padding,
        dilation, transposed, output_padding, groups);
    return ByTorch{output.to(input.scalar_type()), nullptr};
  }
  if (!are_images_or_sequences(input, weight)) return kNotImages;
  if (const auto call = ConvolutionCall::of(input, weight, stride, padding, dilation, transposed,
                                            output_padding, groups.expect_int())) {
    if (auto output = call->forward(or_undefined(bias))) return std::move(*output);
  }
  const at::Tensor stored = undisguised(input);
  if (stored.is_same(input) && !rearranges_weight(input, weight)) return Declined{kByTorch};
  return ByTorch{at::_ops::convolution::redispatch(kCpu, stored, in_format(weight, kChannelsLast),
                                                   bias, stride, padding, dilation, transposed,
                                                   output_padding, groups),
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
  if (!are_images_or_sequences(input, weight, gradient)) return kNotImages;
  if (const auto call = ConvolutionCall::of(input, weight, stride, padding, dilation, transposed,
                                            output_padding, groups.expect_int())) {
    if (auto gradients = call->backward(gradient, wanted)) return std::move(*gradients);
  }
  if (!is_disguised(input) && !is_disguised(gradient) && !rearranges_weight(input, weight))
    return Declined{kByTorch};
  const bool is_last = is_disguised(input) || rearranges_weight(input, weight);
  const auto [dx, dw, db] = at::_ops::convolution_backward::redispatch(
      kCpu, undisguised(gradient), undisguised(input),
      is_last ? in_format(weight, kChannelsLast) : weight, bias_sizes, stride, padding, dilation,
      transposed, output_padding, groups, wanted);
  return ByTorch{Three{dx, laid_out_for(weight, dw), db}, kByTorch};
}

bool are_floats(c10::ArrayRef<c10::IValue> tensors) {
  return std::ranges::all_of(tensors, [](const c10::IValue& each) {
    return is_plain_float(each.toTensor()) && each.toTensor().dim() == 4;
  });
}

/// Lets a pointwise or depthwise layer's input reach its method unwritten.
bool convolve_between_norms(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::ArrayRef<c10::IValue> arguments = arguments_of(op, stack);
  if (!op.operator_name().overload_name.empty() || !are_floats(arguments.slice(0, 2)) ||
      runtime::autocast_type(at::kCPU) || hooks_take_saved_tensors()) {
    return false;
  }
  const at::Tensor& weight = arguments[1].toTensor();
  const bool keeps_recipes = weight.size(1) == 1 || weight.size(2) * weight.size(3) == 1;
  // A layer that trains without a bias is nearly always followed by a norm.
  const bool has_bias = or_undefined(arguments[2].toOptional<at::Tensor>()).defined();
  std::optional<SumsOnTheWay> moments;
  if (!has_bias && c10::GradMode::is_enabled()) moments.emplace();
  run_on_stored(op, stack, keeps_recipes);
  if (moments) attach(stack->back().toTensor(), moments->sums);
  return true;
}

bool differentiate_between_norms(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  constexpr size_t kIsTransposed = 7;
  const c10::ArrayRef<c10::IValue> arguments = arguments_of(op, stack);
  if (c10::GradMode::is_enabled() || !are_floats(arguments.slice(0, 3)) ||
      arguments[kIsTransposed].toBool())
    return false;
  SumsOnTheWay of_input;
  run_on_stored(op, stack, /*keeps_recipes=*/true);
  attach(torch::jit::peek(*stack, 0, 3).toTensor(), of_input.sums);
  return true;
}

const Shortcut kBetweenNorms({"conv2d"}, &convolve_between_norms);
const Shortcut kBackwardBetweenNorms({"convolution_backward"}, &differentiate_between_norms);
const Route<at::_ops::convolution, &convolution> kConvolution;
const Route<at::_ops::convolution_backward, &convolution_backward> kConvolutionBackward;

}  // namespace
}  // namespace stoker::ops
