// Convolution and its backward, by Stoker's methods where they win. Those know only ordinary
// convolutions of images: a sequence is an image of one row, and a transposed convolution is the
// derivative of an ordinary one. A 16-bit convolution that suits no method goes to oneDNN's
// 16-bit kernels, or is widened and comes here again as fp32.

#include <ATen/ops/conv1d_ops.h>
#include <ATen/ops/conv2d_ops.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>
#include <c10/util/ScopeExit.h>

#include "stoker/dispatch/autocast.h"
#include "stoker/dispatch/saved_tensors.h"
#include "stoker/ops/backward.h"
#include "stoker/ops/channels_last.h"
#include "stoker/ops/convolution_methods.h"
#include "stoker/ops/layout.h"
#include "stoker/ops/route.h"

namespace stoker::ops {
namespace {

using Ints = c10::SymIntArrayRef;

constexpr c10::DispatchKeySet kCpu(c10::DispatchKey::CPU);
constexpr c10::DispatchKeySet kRouted({c10::DispatchKey::BackendSelect, c10::DispatchKey::CPU});

/// Whether the 16-bit convolution that this thread is differentiating has its weight and bias from
/// fp32 ones, so that their gradients are to be fp32.
thread_local bool in_cast_layer = false;

const char* reason_for_torch(const at::Tensor& input, bool has_usual_shape) {
  if (is_half(input)) return kNative.reason;
  return has_usual_shape ? "torch is faster for the shape, or more exact for the values"
                         : "not a 1-D or 2-D convolution";
}

bool are_images_or_sequences(const at::Tensor& first, const auto&... others) {
  return (first.dim() == 3 || first.dim() == 4) && first.numel() > 0 &&
         ((others.dim() == first.dim() && others.numel() > 0) && ...);
}

/// Of the weight's and the bias's.
at::ScalarType gradient_type(const at::Tensor& weight) {
  return in_cast_layer ? at::kFloat : weight.scalar_type();
}

/// Of a 16-bit input. oneDNN's grouped convolutions are slower in 16 bits than in fp32. It keeps
/// much memory for each shape in bf16, and the length of a sequence changes from batch to batch.
bool is_native(const at::Tensor& input, const c10::SymInt& groups) {
  const at::ScalarType type = input.scalar_type();
  return groups == 1 && (input.dim() == 3 ? runtime::leaves_matmuls_to_torch(type)
                                          : runtime::is_native_in_torch(type));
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
    const auto method = (is_sequence ? method_for_sequences : method_for_images)(
        shape, groups, input.scalar_type());
    if (!method) return std::nullopt;
    return ConvolutionCall(*method, shape, groups, transposed, input, weight);
  }

  std::optional<at::Tensor> forward(const at::Tensor& given_bias) const {
    const at::Tensor bias = widened(given_bias);
    if (bias.defined() && (bias.dim() != 1 || !is_absent_or_vector(bias, output_sizes()[1]))) {
      return std::nullopt;
    }
    if (!transposed_) {
      const auto made = run({for_method(input_), weight_, bias}, {.output = true});
      return made ? std::optional(as_result(made->output)) : std::nullopt;
    }
    const auto made =
        run({{}, weight_, {}, for_method(input_), at::kFloat, /*leaves_unrounded=*/bias.defined()},
            {.input_gradient = true});
    if (!made) return std::nullopt;
    if (bias.defined()) made->input_gradient.add_(bias.view({-1, 1, 1}));
    return as_result(in_type(input_.scalar_type(), made->input_gradient));
  }

  std::optional<Three> backward(const at::Tensor& gradient, std::array<bool, 3> wanted) const {
    if (as_images(gradient).sizes() != at::IntArrayRef(output_sizes())) return std::nullopt;
    // A bias's gradient needs the output's to be written.
    const at::Tensor upstream =
        for_method(wanted[2] ? undisguised(as_images(gradient)) : as_images(gradient));
    const at::Tensor input = wanted[1] ? for_method(input_) : at::Tensor();
    const at::ScalarType type = gradient_type(weight_);
    const auto made =
        transposed_ ? run({upstream, weight_, {}, input, type}, {wanted[0], false, wanted[1]})
                    : run({input, weight_, {}, upstream, type}, {false, wanted[0], wanted[1]});
    if (!made) return std::nullopt;
    Three results;
    auto& [dx, dw, db] = results;
    if (wanted[0]) dx = as_result(transposed_ ? made->output : made->input_gradient);
    if (wanted[1]) dw = as_given(laid_out_for(weight_, in_type(type, made->weight_gradient)));
    if (wanted[2]) {
      db = in_type(type, takes_images() ? sum_over_pixels(upstream)
                                        : upstream.sum({0, 2, 3}, false, at::kFloat));
    }
    return results;
  }

 private:
  ConvolutionCall(ConvolutionMethod method, const kernels::ConvolutionShape& shape, int64_t groups,
                  bool transposed, const at::Tensor& input, const at::Tensor& weight)
      : method_(method),
        shape_(shape),
        groups_(groups),
        transposed_(transposed),
        is_sequence_(input.dim() == 3),
        input_(as_images(input)),
        weight_(as_images(weight)) {}

  bool takes_images() const { return method_ != ConvolutionMethod::sequences; }

  at::Tensor for_method(const at::Tensor& images) const {
    if (!takes_images()) return images.contiguous();
    return is_disguised(images) ? images : in_format(images, kChannelsLast);
  }

  std::optional<ConvolutionResults<at::Tensor>> run(const ConvolutionTensors& tensors,
                                                    ConvolutionResults<bool> wanted) const {
    return convolve(method_, shape_, groups_, tensors, wanted);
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

  /// In the layout that torch gives it. torch makes a sequence contiguous first, which leaves one
  /// of a single channel as it is.
  at::Tensor as_result(const at::Tensor& images) const {
    const bool is_last = is_disguised(input_) || weight_.suggest_memory_format() == kChannelsLast ||
                         ((!is_sequence_ || input_.is_contiguous()) &&
                          input_.suggest_memory_format() == kChannelsLast);
    const at::MemoryFormat format = is_last ? kChannelsLast : at::MemoryFormat::Contiguous;
    return as_given(with_strides_of(format, in_format(images, format)));
  }

  ConvolutionMethod method_;
  kernels::ConvolutionShape shape_;
  int64_t groups_;
  bool transposed_, is_sequence_;
  at::Tensor input_, weight_;
};

Routed<at::Tensor> convolution(const at::Tensor& input, const at::Tensor& weight,
                               const Optional& bias, Ints stride, Ints padding, Ints dilation,
                               bool transposed, Ints output_padding, const c10::SymInt& groups) {
  if (!plain_and_alike(input, weight, or_undefined(bias))) return kUnusualTensor;
  const bool has_usual_shape = are_images_or_sequences(input, weight);
  if (has_usual_shape) {
    const auto call = ConvolutionCall::of(input, weight, stride, padding, dilation, transposed,
                                          output_padding, groups.expect_int());
    if (auto output = call ? call->forward(or_undefined(bias)) : std::nullopt)
      return std::move(*output);
  }

  const auto redispatch = [&](c10::DispatchKeySet keys, const auto&... operands) {
    return at::_ops::convolution::redispatch(keys, operands..., stride, padding, dilation,
                                             transposed, output_padding, groups);
  };
  const at::Tensor stored = undisguised(input);
  if (is_half(input) && !is_native(input, groups)) {
    const at::Tensor output =
        redispatch(kRouted, widened(stored), widened(weight), widened(or_undefined(bias)));
    return ByTorch{output.to(input.scalar_type()), nullptr};
  }
  const bool is_last = has_usual_shape && (is_disguised(input) || rearranges_weight(input, weight));
  return ByTorch{
      redispatch(kCpu, stored, is_last ? in_format(weight, kChannelsLast) : weight, bias),
      reason_for_torch(input, has_usual_shape)};
}

Routed<Three> convolution_backward(const at::Tensor& gradient, const at::Tensor& input,
                                   const at::Tensor& weight, at::OptionalSymIntArrayRef bias_sizes,
                                   Ints stride, Ints padding, Ints dilation, bool transposed,
                                   Ints output_padding, const c10::SymInt& groups,
                                   std::array<bool, 3> wanted) {
  if (!gradient.defined() || !plain_and_alike(input, weight, gradient)) return kUnusualTensor;
  const bool has_usual_shape = are_images_or_sequences(input, weight, gradient);
  if (has_usual_shape) {
    const auto call = ConvolutionCall::of(input, weight, stride, padding, dilation, transposed,
                                          output_padding, groups.expect_int());
    if (auto gradients = call ? call->backward(gradient, wanted) : std::nullopt)
      return std::move(*gradients);
  }

  const auto redispatch = [&](c10::DispatchKeySet keys, const auto&... operands) {
    const auto [dx, dw, db] = at::_ops::convolution_backward::redispatch(
        keys, operands..., bias_sizes, stride, padding, dilation, transposed, output_padding,
        groups, wanted);
    return Three{in_type(input.scalar_type(), dx), in_type(gradient_type(weight), dw),
                 in_type(gradient_type(weight), db)};
  };
  const at::Tensor upstream = undisguised(gradient);
  const at::Tensor stored = undisguised(input);
  if (is_half(input) && !is_native(input, groups)) {
    return ByTorch{redispatch(kRouted, widened(upstream), widened(stored), widened(weight)),
                   nullptr};
  }
  const bool is_last = has_usual_shape && (is_disguised(input) || rearranges_weight(input, weight));
  Three gradients =
      redispatch(kCpu, upstream, stored, is_last ? in_format(weight, kChannelsLast) : weight);
  if (is_last || (has_usual_shape && is_disguised(gradient)))
    std::get<1>(gradients) = laid_out_for(weight, std::get<1>(gradients));
  return ByTorch{std::move(gradients), reason_for_torch(input, has_usual_shape)};
}

bool are_plain_images(c10::ArrayRef<c10::IValue> tensors) {
  return std::ranges::all_of(tensors, [](const c10::IValue& each) {
    return is_plain_float_or_half(each.toTensor()) && each.toTensor().dim() == 4;
  });
}

/// Lets a pointwise or depthwise layer's input reach its method unwritten.
bool convolve_between_norms(const BoxedOp& op) {
  const c10::ArrayRef<c10::IValue> arguments = op.arguments();
  if (!op.schema().overload_name().empty() || !are_plain_images(arguments.slice(0, 2)) ||
      dispatch::has_saved_tensor_hooks()) {
    return false;
  }
  // A cast would ask for the input's memory.
  const at::ScalarType type = arguments[0].toTensor().scalar_type();
  if (dispatch::autocast_type(at::kCPU).value_or(type) != type) return false;
  const at::Tensor& weight = arguments[1].toTensor();
  const bool keeps_recipes = weight.size(1) == 1 || weight.size(2) * weight.size(3) == 1;
  // A layer that trains without a bias is nearly always followed by a norm.
  const bool has_bias = or_undefined(arguments[2].toOptional<at::Tensor>()).defined();
  std::optional<FusedSumsGuard> moments;
  if (!has_bias && c10::GradMode::is_enabled()) moments.emplace();
  run_on_stored(op, keeps_recipes);
  if (moments) attach(op.results().back().toTensor(), moments->sums);
  return true;
}

bool differentiate_between_norms(const BoxedOp& op) {
  constexpr size_t kIsTransposed = 7;
  const c10::ArrayRef<c10::IValue> arguments = op.arguments();
  if (c10::GradMode::is_enabled() || !are_plain_images(arguments.slice(0, 3)) ||
      arguments[kIsTransposed].toBool())
    return false;
  FusedSumsGuard of_input;
  run_on_stored(op, /*keeps_recipes=*/true);
  attach(op.results().front().toTensor(), of_input.sums);
  return true;
}

const Shortcut kBetweenNorms({"conv2d"}, &convolve_between_norms);
const Shortcut kBackwardBetweenNorms({"convolution_backward"}, &differentiate_between_norms);
const Route<at::_ops::convolution, &convolution> kConvolution;
const Route<at::_ops::convolution_backward, &convolution_backward> kConvolutionBackward;

/// A convolution under autocast, whose weight's and bias's gradients are written straight in fp32.
/// It calls torch's ops, so that they are routed, counted and given their shortcuts as in any type.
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

}  // namespace stoker::ops
