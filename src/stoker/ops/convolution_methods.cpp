#include "stoker/ops/convolution_methods.h"

#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>
#include <ATen/ops/empty.h>

#include <algorithm>

#include "stoker/core/tensors.h"
#include "stoker/ops/layout.h"
#include "stoker/ops/matmul.h"
#include "stoker/runtime/kernel_choice.h"

namespace stoker::ops {
namespace {

using kernels::Axis;
using kernels::ConvolutionShape;
using kernels::Pass;
using Result = std::optional<at::Tensor>;
using Method = Result (*)(Isa, Pass, const ConvolutionShape&, const ConvolutionTensors&);

at::Tensor new_images(Pass pass, const ConvolutionShape& s) {
  return pass == Pass::output ? at::empty({s.samples, s.output_channels, s.y.output, s.x.output},
                                          at::kFloat, kChannelsLast)
                              : at::empty({s.samples, s.input_channels, s.y.input, s.x.input},
                                          at::kFloat, kChannelsLast);
}

/// A method that is one kernel.
template <class Job>
Result by_kernel(Isa isa, Pass pass, const ConvolutionShape& shape,
                 const ConvolutionTensors& tensors) {
  const at::Tensor weight = in_format(tensors.weight, at::MemoryFormat::Contiguous);
  const at::Tensor result = pass == Pass::weight_gradient ? at::empty(weight.sizes(), at::kFloat)
                                                          : new_images(pass, shape);
  Job job{{pass, shape, floats(tensors.input), floats(weight), floats(tensors.bias),
           floats(tensors.output_gradient), mutable_floats(result)}};
  bool usable = true;
  if constexpr (std::is_same_v<Job, kernels::Winograd>) job.usable = &usable;
  kernels::run(isa, job);
  return usable ? Result(result) : std::nullopt;
}

/// A channels-last tensor as a matrix with a row for each pixel, or for each filter.
at::Tensor as_rows(const at::Tensor& tensor, int64_t columns) {
  return tensor.as_strided({tensor.numel() / columns, columns}, {columns, 1});
}

bool is_pointwise(const ConvolutionShape& shape) {
  const auto along = [](const Axis& axis) {
    return axis.kernel == 1 && axis.stride == 1 && axis.padding == 0;
  };
  return along(shape.y) && along(shape.x);
}

/// Matrix products with the input's patches. A pointwise convolution's input is its own patches.
Result by_patches(Isa isa, Pass pass, const ConvolutionShape& shape,
                  const ConvolutionTensors& tensors) {
  const int64_t depth = shape.taps() * shape.input_channels;
  const bool of_weight = pass == Pass::weight_gradient;
  at::Tensor result = of_weight ? at::empty(tensors.weight.sizes(), at::kFloat, kChannelsLast)
                                : new_images(pass, shape);
  const at::Tensor filters =
      as_rows(of_weight ? result : in_format(tensors.weight, kChannelsLast), depth);
  const at::Tensor& images = pass == Pass::input_gradient ? result : tensors.input;
  const at::Tensor outputs =
      as_rows(pass == Pass::output ? result : tensors.output_gradient, shape.output_channels);
  const bool pointwise = is_pointwise(shape);
  const at::Tensor patches =
      pointwise ? as_rows(images, depth) : at::empty({outputs.size(0), depth}, at::kFloat);

  if (pass == Pass::input_gradient) {
    multiply_into(isa, patches, outputs, filters);
    if (!pointwise)
      kernels::run(isa, kernels::SumPatches{shape, floats(patches), mutable_floats(images)});
    return result;
  }
  if (!pointwise)
    kernels::run(isa, kernels::GatherPatches{shape, floats(images), mutable_floats(patches)});
  if (of_weight) {
    multiply_into(isa, filters, outputs.t(), patches);
  } else {
    multiply_into(isa, outputs, patches, filters.t(), 1, tensors.bias);
  }
  return result;
}

/// Compares all three passes with torch's in float64, where it needs no generated code.
template <Method Convolve, int64_t Stride, bool Grouped>
bool convolution_agrees(Isa isa) {
  using runtime::sample;
  constexpr int64_t kChannels = 19;
  constexpr int64_t kGroups = Grouped ? kChannels : 1;
  constexpr Axis kAxis{
      .input = 5, .output = 4 / Stride + 1, .kernel = 3, .stride = Stride, .padding = 1};
  const ConvolutionShape shape{2, kChannels, kChannels, kAxis, kAxis};
  const at::Tensor input = sample({2, kChannels, 5, 5}).contiguous(kChannelsLast);
  const at::Tensor weight = sample({kChannels, kChannels / kGroups, 3, 3}, 1);
  const at::Tensor upstream =
      sample({2, kChannels, kAxis.output, kAxis.output}, 2).contiguous(kChannelsLast);

  const auto wide = [](const at::Tensor& tensor) { return tensor.to(at::kDouble).contiguous(); };
  const at::Tensor output = at::convolution(wide(input), wide(weight), {}, {Stride, Stride}, {1, 1},
                                            {1, 1}, false, {0, 0}, kGroups);
  const auto [dx, dw, db] =
      at::convolution_backward(wide(upstream), wide(input), wide(weight), {}, {Stride, Stride},
                               {1, 1}, {1, 1}, false, {0, 0}, kGroups, {true, true, false});
  const auto matches = [&](Pass pass, const at::Tensor& expected) {
    const Result ours = Convolve(isa, pass, shape, {input, weight, {}, upstream});
    return ours && runtime::nearly_equal(*ours, expected);
  };
  return matches(Pass::output, output) && matches(Pass::input_gradient, dx) &&
         matches(Pass::weight_gradient, dw);
}

template <Method Convolve, int64_t Stride, bool Grouped>
struct CheckedMethod {
  constexpr explicit CheckedMethod(const char* name)
      : choice(name, &convolution_agrees<Convolve, Stride, Grouped>, Isa::avx2) {}

  Result operator()(Pass pass, const ConvolutionShape& shape,
                    const ConvolutionTensors& tensors) const {
    const std::optional<Isa> isa = choice.get();
    return isa ? Convolve(*isa, pass, shape, tensors) : std::nullopt;
  }

  runtime::KernelChoice choice;
};

constinit const CheckedMethod<&by_kernel<kernels::Winograd>, 1, false> kWinograd("Winograd");
constinit const CheckedMethod<&by_kernel<kernels::Depthwise>, 2, true> kDepthwise("depthwise");
constinit const CheckedMethod<&by_patches, 2, false> kPatches("patch");

bool suits_winograd(const ConvolutionShape& shape) {
  const auto fits = [](const Axis& axis) {
    return axis.kernel == 3 && axis.stride == 1 && axis.dilation == 1 && axis.padding <= 2;
  };
  // With fewer tiles, transforming the filters costs more than the tiles save. Thin images waste
  // most of each tile.
  const int64_t tiles =
      kernels::divide_up(shape.y.output, 4) * kernels::divide_up(shape.x.output, 4);
  return fits(shape.y) && fits(shape.x) &&
         std::min(shape.input_channels, shape.output_channels) >= 12 &&
         shape.samples * tiles >= 24 && 2 * shape.y.output * shape.x.output >= 16 * tiles;
}

/// Patches pay where each is used for many filters and all of them fit in cache. Elsewhere oneDNN's
/// direct convolution wins.
bool suits_patches(const ConvolutionShape& shape) {
  constexpr int64_t kMostFloats = int64_t{2} << 20;
  const int64_t floats =
      shape.samples * shape.y.output * shape.x.output * shape.taps() * shape.input_channels;
  if (is_pointwise(shape)) return std::min(shape.input_channels, shape.output_channels) >= 32;
  return shape.output_channels >= 128 && floats <= kMostFloats;
}

}  // namespace

bool has_method(const ConvolutionShape& shape, int64_t groups) {
  if (groups == 1) return suits_winograd(shape) || suits_patches(shape);
  return groups >= 8 && groups == shape.input_channels && groups == shape.output_channels;
}

Result convolve(Pass pass, const ConvolutionShape& shape, int64_t groups,
                const ConvolutionTensors& tensors) {
  if (groups > 1) return kDepthwise(pass, shape, tensors);
  return suits_winograd(shape) ? kWinograd(pass, shape, tensors) : kPatches(pass, shape, tensors);
}

}  // namespace stoker::ops
