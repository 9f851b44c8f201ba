// One-dimensional convolutions as matmuls, a sample and a group at a time. oneDNN would first
// rearrange the sequences and the weights, and then its results.

#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>
#include <ATen/ops/from_blob.h>

#include "stoker/kernels/convolution.h"
#include "stoker/ops/convolution_methods.h"
#include "stoker/ops/matmul.h"
#include "stoker/ops/route.h"

namespace stoker::ops {
namespace {

/// c = a b + bias, rounded once. The bias is a column, or undefined.
void multiply_with_bias_by_row(Isa isa, const at::Tensor& c, const at::Tensor& a,
                               const at::Tensor& b, const at::Tensor& bias) {
  if (!bias.defined()) return matmul_into(isa, c, a, b);
  const at::Tensor sums = is_half(c) ? new_floats(c.sizes()) : c;
  matmul_into(isa, sums.copy_(bias), a, b, 1, {}, /*accumulate=*/true);
  if (is_half(c)) c.copy_(sums);
}

ConvolutionResults<at::Tensor> multiply_sequences(Isa isa, const kernels::ConvolutionShape& shape,
                                                  int64_t groups, const ConvolutionTensors& tensors,
                                                  ConvolutionResults<bool> wanted) {
  const kernels::Axis axis = shape.x;
  const int64_t channels = shape.input_channels / groups;
  const int64_t filters = shape.output_channels / groups;
  const int64_t depth = channels * axis.kernel;
  const at::ScalarType type = tensors.weight.scalar_type();
  const at::Tensor weight =
      wanted.output || wanted.input_gradient ? tensors.weight.contiguous() : at::Tensor();
  const auto new_sequences = [&](int64_t rows, int64_t length) {
    return at::empty({shape.samples, rows, 1, length}, tensors.result_type());
  };
  ConvolutionResults<at::Tensor> results;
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
  const kernels::ConvolutionShape shape{
      2,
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

std::optional<ConvolutionResults<at::Tensor>> convolve_sequences(
    const kernels::ConvolutionShape& shape, int64_t groups, const ConvolutionTensors& tensors,
    ConvolutionResults<bool> wanted) {
  const std::optional<Isa> isa = kSequenceChoice.get();
  if (!isa) return std::nullopt;
  return multiply_sequences(*isa, shape, groups, tensors, wanted);
}

}  // namespace stoker::ops
