#pragma once

// Stoker's ways to convolve, on tensors and without autograd.

#include <ATen/core/Tensor.h>

#include <optional>

#include "stoker/kernels/convolution.h"
#include "stoker/ops/channels_last.h"

namespace stoker::ops {

enum class ConvolutionMethod : std::uint8_t { depthwise, winograd, streamed, patches, sequences };

/// Patches are made for so many elements' worth of pixels at a time, which the last cache holds.
inline constexpr int64_t kPatchChunkElements = int64_t{2} << 20;

/// Nothing where torch's op is faster, or the images must be widened first.
std::optional<ConvolutionMethod> method_for_images(const kernels::ConvolutionShape& shape,
                                                   int64_t groups, at::ScalarType type);

/// The same for sequences, which are images of one row.
std::optional<ConvolutionMethod> method_for_sequences(const kernels::ConvolutionShape& shape,
                                                      int64_t groups, at::ScalarType type);

/// The operands of a convolution. A result needs two of them, and the output may have a bias.
/// The bias is fp32, and the others are fp32, bf16 or f16 alike.
struct ConvolutionTensors {
  at::ScalarType result_type() const {
    return leaves_unrounded ? at::kFloat : weight.scalar_type();
  }

  at::Tensor input, weight, bias, output_gradient;
  at::ScalarType weight_gradient_type = at::kFloat;  ///< It may be made in fp32 all the same.
  bool leaves_unrounded = false;  ///< Whether the images that are made are fp32 in any case.
};

/// The results, or which of them are wanted.
template <class Value>
struct ConvolutionResults {
  Value output{}, input_gradient{}, weight_gradient{};
};

/// While it lives, a method on this thread may take the sums that a BatchNorm will want of its
/// result: the output's moments, or the sums of the gradient of an unwritten input.
struct FusedSumsGuard {
  FusedSumsGuard();
  ~FusedSumsGuard();
  FusedSumsGuard(const FusedSumsGuard&) = delete;
  FusedSumsGuard& operator=(const FusedSumsGuard&) = delete;

  std::shared_ptr<ChannelSums> sums;  ///< Null if it took none.
};

/// Runs a method that was chosen for the shape. Images come and go channels-last, and may come
/// disguised. Sequences and their weights come and go contiguous. Nothing if torch's op is needed
/// after all: on this CPU, or for values that Winograd would blur.
std::optional<ConvolutionResults<at::Tensor>> convolve(ConvolutionMethod method,
                                                       const kernels::ConvolutionShape& shape,
                                                       int64_t groups,
                                                       const ConvolutionTensors& tensors,
                                                       ConvolutionResults<bool> wanted);

}  // namespace stoker::ops
