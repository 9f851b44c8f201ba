#include "stoker/ops/convolution_methods.h"

#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <algorithm>

#include "stoker/core/tensors.h"
#include "stoker/kernels/convolution.h"
#include "stoker/kernels/matrix.h"
#include "stoker/ops/channel_norm.h"
#include "stoker/ops/layout.h"
#include "stoker/ops/matmul.h"
#include "stoker/ops/route.h"
#include "stoker/runtime/kernel_choice.h"

namespace stoker::ops {
namespace {

using kernels::Axis;
using kernels::ConvolutionShape;
using Convolved = ConvolutionResults<at::Tensor>;

/// Fills the results that are defined, whose weights are in the method's layout. False if it
/// cannot.
using Method = bool (*)(Isa, const ConvolutionShape&, const ConvolutionTensors&, const Convolved&);

thread_local FusedSumsGuard* fused_sums = nullptr;

/// Without the operands that may be unwritten.
kernels::Convolution job_of(const ConvolutionShape& shape, const ConvolutionTensors& tensors,
                            const Convolved& results) {
  return {.shape = shape,
          .weight = array_of(tensors.weight),
          .bias = floats(tensors.bias),
          .output = mutable_array_of(results.output),
          .input_gradient = mutable_array_of(results.input_gradient),
          .weight_gradient = mutable_floats(results.weight_gradient)};
}

bool by_winograd(Isa isa, const ConvolutionShape& shape, const ConvolutionTensors& tensors,
                 const Convolved& results) {
  bool usable = true;
  kernels::Winograd job{job_of(shape, tensors, results), &usable};
  job.input = array_of(undisguised(tensors.input));
  job.output_gradient = array_of(undisguised(tensors.output_gradient));
  kernels::run(isa, job);
  return usable;
}

/// A method whose kernel can fuse the BatchNorms on either side.
template <class Job>
bool with_norms(Isa isa, const ConvolutionShape& shape, const ConvolutionTensors& tensors,
                const Convolved& results) {
  Job job{{job_of(shape, tensors, results)}};
  const bool takes_input = Job::fuses_norms(shape);
  const bool takes_output =
      takes_input || (std::is_same_v<Job, kernels::Streamed> && !job.input_gradient);
  const auto is_batch_norm = [&](const NormOutput& y, const kernels::ChannelShape& own) {
    return y.norm->isa == isa && y.norm->groups.shape == own;
  };
  const auto input = takes_input ? recipe_as<NormOutput>(tensors.input) : nullptr;
  const auto gradient = takes_output ? recipe_as<NormGradient>(tensors.output_gradient) : nullptr;
  std::optional<kernels::Normalisation> input_norm;
  std::optional<kernels::ChannelGradient> output_norm;
  if (input && is_batch_norm(*input, shape.inputs())) {
    job.input_norm = &input_norm.emplace(input->job());
  } else {
    job.input = array_of(undisguised(tensors.input));
  }
  if (gradient && is_batch_norm(gradient->output, shape.outputs())) {
    job.output_norm = &output_norm.emplace(gradient->job());
  } else {
    job.output_gradient = array_of(undisguised(tensors.output_gradient));
  }

  const auto new_sums = [](int64_t channels) -> ChannelSums& {
    fused_sums->sums = std::make_shared<ChannelSums>(
        ChannelSums{std::vector<double>(channels), std::vector<double>(channels)});
    return *fused_sums->sums;
  };
  kernels::ChannelMoments moments;
  kernels::ChannelGradientSums gradient_sums;
  if (fused_sums && job.output && takes_output) {
    ChannelSums& sums = new_sums(shape.output_channels);
    moments = {shape.outputs(), job.output, sums.first.data(), sums.second.data()};
    job.output_moments = &moments;
  } else if (fused_sums && job.input_gradient && input_norm &&
             input->activation.kind != kernels::Nonlinearity::Kind::none) {
    ChannelSums& sums = new_sums(shape.input_channels);
    sums.input = input;
    gradient_sums = {*input_norm, job.input_gradient, sums.first.data(), sums.second.data()};
    job.input_sums = &gradient_sums;
  }
  kernels::run(isa, job);
  return true;
}

/// Rows of a channels-last tensor, taken as a matrix with a row for each pixel or each filter.
at::Tensor some_rows(const at::Tensor& tensor, int64_t first, int64_t count, int64_t columns) {
  const kernels::Array start = array_of(undisguised(tensor)).from(first * columns);
  return at::from_blob(const_cast<void*>(start.data), {count, columns}, tensor.scalar_type());
}

int64_t patch_chunks_in(const ConvolutionShape& shape) {
  if (shape.is_pointwise()) return 1;
  return kernels::divide_up(shape.output_pixels() * shape.depth(), kPatchChunkElements);
}

constexpr auto kAsTorchHasIt = at::MemoryFormat::Contiguous;

/// Each of the matrices that the rows of `from` hold.
at::Tensor with_rows_transposed(Isa isa, const at::Tensor& from, int64_t rows, int64_t columns) {
  at::Tensor to = at::empty(from.sizes(), from.scalar_type());
  kernels::run(
      isa, kernels::Transpose{from.size(0), rows, columns, array_of(from), mutable_array_of(to)});
  return to;
}

/// Matmuls with the input's patches (im2col), whose elements are put in the order of a filter's. A
/// pointwise convolution's input is its own patches.
template <at::MemoryFormat WeightFormat>
bool by_patches(Isa isa, const ConvolutionShape& shape, const ConvolutionTensors& tensors,
                const Convolved& results) {
  const int64_t depth = shape.depth();
  const int64_t filters = shape.output_channels;
  const int64_t pixels = shape.output_pixels();
  const bool pointwise = shape.is_pointwise();
  // Patches are summed into whole images.
  const int64_t unit = results.input_gradient.defined() ? pixels / shape.samples : 1;
  const int64_t chunk = kernels::round_up(kernels::divide_up(pixels, patch_chunks_in(shape)), unit);
  // A chunk's patches, and after them their gradient, which stays fp32 until it has been summed.
  const at::ScalarType widest =
      results.input_gradient.defined() ? at::kFloat : tensors.weight.scalar_type();
  const at::Tensor scratch = pointwise ? at::Tensor() : at::empty({chunk, depth}, widest);

  for (int64_t first = 0; first < pixels; first += chunk) {
    const int64_t count = std::min(chunk, pixels - first);
    const auto patches_of = [&](const at::Tensor& images, at::ScalarType type) {
      return pointwise ? some_rows(images, 0, count, depth)
                       : at::from_blob(scratch.mutable_data_ptr(), {count, depth}, type);
    };
    const auto outputs = [&](const at::Tensor& all) {
      return some_rows(all, first, count, filters);
    };
    const auto weights = [&](const at::Tensor& all) { return some_rows(all, 0, filters, depth); };
    at::Tensor patches;
    if (results.output.defined() || results.weight_gradient.defined()) {
      patches = patches_of(tensors.input, tensors.weight.scalar_type());
      if (!pointwise) {
        kernels::run(
            isa, kernels::GatherPatches{shape, first, count, array_of(undisguised(tensors.input)),
                                        mutable_array_of(patches)});
      }
      if constexpr (WeightFormat == kAsTorchHasIt)
        patches = with_rows_transposed(isa, patches, shape.taps(), shape.input_channels);
    }
    if (results.output.defined()) {
      matmul_into(isa, outputs(results.output), patches, weights(tensors.weight).t(), 1,
                  tensors.bias);
    }
    if (results.weight_gradient.defined()) {
      matmul_into(isa, weights(results.weight_gradient), outputs(tensors.output_gradient).t(),
                  patches, 1, {}, /*accumulate=*/first > 0);
    }
    if (!results.input_gradient.defined()) continue;
    patches = patches_of(results.input_gradient, at::kFloat);
    matmul_into(isa, patches, outputs(tensors.output_gradient), weights(tensors.weight));
    if (pointwise) continue;
    if constexpr (WeightFormat == kAsTorchHasIt)
      patches = with_rows_transposed(isa, patches, shape.input_channels, shape.taps());
    ConvolutionShape part = shape;
    part.samples = count / unit;
    const int64_t start = first / unit * shape.y.input * shape.x.input * shape.input_channels;
    kernels::run(isa, kernels::SumPatches{part, floats(patches),
                                          mutable_array_of(results.input_gradient).from(start)});
  }
  return true;
}

template <Method Convolve, at::MemoryFormat WeightFormat>
std::optional<Convolved> run_method(Isa isa, const ConvolutionShape& s, ConvolutionTensors tensors,
                                    ConvolutionResults<bool> wanted) {
  const auto made = [](bool is_wanted, at::IntArrayRef sizes, at::ScalarType type,
                       at::MemoryFormat format) {
    return is_wanted ? at::empty(sizes, type, format) : at::Tensor();
  };
  const at::ScalarType type = tensors.result_type();
  const bool is_one_matmul = Convolve == &by_patches<WeightFormat> && patch_chunks_in(s) == 1;
  const Convolved results{
      made(wanted.output, {s.samples, s.output_channels, s.y.output, s.x.output}, type,
           kChannelsLast),
      made(wanted.input_gradient, {s.samples, s.input_channels, s.y.input, s.x.input}, type,
           kChannelsLast),
      made(wanted.weight_gradient, tensors.weight.sizes(),
           is_one_matmul ? tensors.weight_gradient_type : at::kFloat, WeightFormat)};
  if (wanted.output || wanted.input_gradient) {
    tensors.weight = in_format(tensors.weight, WeightFormat);
  }
  return Convolve(isa, s, tensors, results) ? std::optional(results) : std::nullopt;
}

bool is_rounding_of(const at::Tensor& ours, const at::Tensor& exact) {
  return is_half(ours) ? ours.to(at::kDouble).allclose(exact, 0x1p-8, 1e-3)
                       : runtime::nearly_equal(ours, exact);
}

/// Compares all three results with torch's in float64, where it needs no generated code.
template <auto Run, int64_t Stride, bool Grouped>
bool method_agrees_in(at::ScalarType type, Isa isa) {
  using runtime::sample;
  constexpr int64_t kChannels = 19;
  constexpr int64_t kGroups = Grouped ? kChannels : 1;
  constexpr Axis kAxis{
      .input = 5, .output = 4 / Stride + 1, .kernel = 3, .stride = Stride, .padding = 1};
  const ConvolutionShape shape{2, kChannels, kChannels, kAxis, kAxis};
  const at::Tensor input = sample({2, kChannels, 5, 5}).to(type, false, false, kChannelsLast);
  const at::Tensor weight = sample({kChannels, kChannels / kGroups, 3, 3}, 1).to(type);
  const at::Tensor upstream =
      sample({2, kChannels, kAxis.output, kAxis.output}, 2).to(type, false, false, kChannelsLast);

  const auto wide = [](const at::Tensor& tensor) { return tensor.to(at::kDouble).contiguous(); };
  const at::Tensor output = at::convolution(wide(input), wide(weight), {}, {Stride, Stride}, {1, 1},
                                            {1, 1}, false, {0, 0}, kGroups);
  const auto [dx, dw, db] =
      at::convolution_backward(wide(upstream), wide(input), wide(weight), {}, {Stride, Stride},
                               {1, 1}, {1, 1}, false, {0, 0}, kGroups, {true, true, false});
  const auto forward = Run(isa, shape, {input, weight}, {.output = true});
  const auto backward = Run(isa, shape, {input, weight, {}, upstream}, {false, true, true});
  return forward && backward && is_rounding_of(forward->output, output) &&
         is_rounding_of(backward->input_gradient, dx) &&
         is_rounding_of(backward->weight_gradient, dw);
}

template <auto Run, int64_t Stride, bool Grouped>
bool convolution_agrees(Isa isa) {
  return method_agrees_in<Run, Stride, Grouped>(at::kFloat, isa) &&
         method_agrees_in<Run, Stride, Grouped>(at::kBFloat16, isa);
}

template <Method Convolve, at::MemoryFormat WeightFormat, int64_t Stride, bool Grouped = false>
struct CheckedMethod {
  static constexpr auto kRun = &run_method<Convolve, WeightFormat>;

  constexpr explicit CheckedMethod(const char* name)
      : choice(name, &convolution_agrees<kRun, Stride, Grouped>, Isa::avx2) {}

  std::optional<Convolved> operator()(const ConvolutionShape& shape,
                                      const ConvolutionTensors& tensors,
                                      ConvolutionResults<bool> wanted) const {
    // The check at first use runs the method too, and its sums are not to be kept.
    FusedSumsGuard* const wanted_sums = std::exchange(fused_sums, nullptr);
    const std::optional<Isa> isa = choice.get();
    fused_sums = wanted_sums;
    return isa ? kRun(*isa, shape, tensors, wanted) : std::nullopt;
  }

  runtime::KernelChoice choice;
};

constinit const CheckedMethod<&by_winograd, kAsTorchHasIt, 1> kWinograd("Winograd");
constinit const CheckedMethod<&with_norms<kernels::Depthwise>, kAsTorchHasIt, 2, true> kDepthwise(
    "depthwise");
constinit const CheckedMethod<&with_norms<kernels::Streamed>, kChannelsLast, 2> kStreamed(
    "streamed");
constinit const CheckedMethod<&by_patches<kChannelsLast>, kChannelsLast, 2> kPatches("patch");
constinit const CheckedMethod<&by_patches<kAsTorchHasIt>, kAsTorchHasIt, 2> kFewPatches(
    "transposed patch");

/// c = a b + bias, rounded once. The bias is a column, or undefined.
void multiply_with_bias_by_row(Isa isa, const at::Tensor& c, const at::Tensor& a,
                               const at::Tensor& b, const at::Tensor& bias) {
  if (!bias.defined()) return matmul_into(isa, c, a, b);
  const at::Tensor sums = is_half(c) ? new_floats(c.sizes()) : c;
  matmul_into(isa, sums.copy_(bias), a, b, 1, {}, /*accumulate=*/true);
  if (is_half(c)) c.copy_(sums);
}

/// One-dimensional convolutions as matmuls, a sample and a group at a time. oneDNN would first
/// rearrange the sequences and the weights, and then its results.
Convolved multiply_sequences(Isa isa, const ConvolutionShape& shape, int64_t groups,
                             const ConvolutionTensors& tensors, ConvolutionResults<bool> wanted) {
  const Axis axis = shape.x;
  const int64_t channels = shape.input_channels / groups;
  const int64_t filters = shape.output_channels / groups;
  const int64_t depth = channels * axis.kernel;
  const at::ScalarType type = tensors.weight.scalar_type();
  const at::Tensor weight =
      wanted.output || wanted.input_gradient ? tensors.weight.contiguous() : at::Tensor();
  const auto new_sequences = [&](int64_t rows, int64_t length) {
    return at::empty({shape.samples, rows, 1, length}, tensors.result_type());
  };
  Convolved results;
  if (wanted.output) results.output = new_sequences(shape.output_channels, axis.output);
  if (wanted.input_gradient)
    results.input_gradient = new_sequences(shape.input_channels, axis.input);
  if (wanted.weight_gradient) results.weight_gradient = new_floats(tensors.weight.sizes());

  // A part's patches, and after them their gradient, which stays fp32 until it has been summed.
  const at::Tensor scratch =
      at::empty({depth, axis.output}, wanted.input_gradient ? at::kFloat : type);
  const at::Tensor patches = at::from_blob(scratch.mutable_data_ptr(), scratch.sizes(), type);
  for (int64_t part = 0; part < shape.samples * groups; ++part) {
    const auto outputs = [&](const at::Tensor& all) {
      return all.view({-1, filters, axis.output})[part];
    };
    const auto weights = [&](const at::Tensor& all) {
      return all.view({groups, filters, depth})[part % groups];
    };
    const int64_t start = part * channels * axis.input;
    if (wanted.output || wanted.weight_gradient) {
      kernels::run(isa, kernels::GatherSequence{axis, channels, array_of(tensors.input).from(start),
                                                mutable_array_of(patches)});
    }
    if (wanted.output) {
      const at::Tensor bias = tensors.bias.defined()
                                  ? tensors.bias.view({groups, filters, 1})[part % groups]
                                  : at::Tensor();
      multiply_with_bias_by_row(isa, outputs(results.output), weights(weight), patches, bias);
    }
    if (wanted.weight_gradient) {
      matmul_into(isa, weights(results.weight_gradient), outputs(tensors.output_gradient),
                  patches.t(), 1, {}, /*accumulate=*/part >= groups);
    }
    if (wanted.input_gradient) {
      matmul_into(isa, scratch, weights(weight).t(), outputs(tensors.output_gradient));
      kernels::run(isa, kernels::SumSequence{axis, channels, floats(scratch),
                                             mutable_array_of(results.input_gradient).from(start)});
    }
  }
  return results;
}

bool sequences_agree(Isa isa) {
  using runtime::nearly_equal;
  const ConvolutionShape shape{2,
                               3,
                               5,
                               {.input = 1, .output = 1},
                               {.input = 37, .output = 19, .kernel = 3, .stride = 2, .padding = 1}};
  const at::Tensor input = runtime::sample({2, 3, 1, 37});
  const at::Tensor weight = runtime::sample({5, 3, 1, 3}, 1);
  const at::Tensor upstream = runtime::sample({2, 5, 1, 19}, 2);
  const auto ours =
      multiply_sequences(isa, shape, 1, {input, weight, {}, upstream}, {true, true, true});
  // In float64, torch needs no generated code.
  const auto wide = [](const at::Tensor& tensor) { return tensor.to(at::kDouble); };
  const auto [dx, dw, db] =
      at::convolution_backward(wide(upstream), wide(input), wide(weight), {}, {1, 2}, {0, 1},
                               {1, 1}, false, {0, 0}, 1, {true, true, false});
  return nearly_equal(ours.output, at::convolution(wide(input), wide(weight), {}, {1, 2}, {0, 1},
                                                   {1, 1}, false, {0, 0}, 1)) &&
         nearly_equal(ours.input_gradient, dx) && nearly_equal(ours.weight_gradient, dw);
}

constinit const runtime::KernelChoice kSequenceChoice("sequence", &sequences_agree, Isa::avx2);

}  // namespace

FusedSumsGuard::FusedSumsGuard() { fused_sums = this; }
FusedSumsGuard::~FusedSumsGuard() { fused_sums = nullptr; }

std::optional<Convolved> convolve(ConvolutionMethod method, const ConvolutionShape& shape,
                                  int64_t groups, const ConvolutionTensors& tensors,
                                  ConvolutionResults<bool> wanted) {
  switch (method) {
    case ConvolutionMethod::depthwise: return kDepthwise(shape, tensors, wanted);
    case ConvolutionMethod::winograd: return kWinograd(shape, tensors, wanted);
    case ConvolutionMethod::streamed: return kStreamed(shape, tensors, wanted);
    case ConvolutionMethod::sequences:
      if (const std::optional<Isa> isa = kSequenceChoice.get())
        return multiply_sequences(*isa, shape, groups, tensors, wanted);
      return std::nullopt;
    case ConvolutionMethod::patches: break;
  }
  // Either the filters or the patches must be rearranged, so it is whichever are fewer.
  const bool has_few_patches = shape.output_pixels() < shape.output_channels && shape.taps() > 1 &&
                               !tensors.weight.is_contiguous(kChannelsLast);
  return has_few_patches ? kFewPatches(shape, tensors, wanted) : kPatches(shape, tensors, wanted);
}

}  // namespace stoker::ops
