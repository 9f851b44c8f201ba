#pragma once

// Which way of convolving is fastest for a shape and a type on this CPU.

#include <c10/core/ScalarType.h>

#include <optional>

#include "stoker/kernels/convolution.h"

namespace stoker::ops {

enum class ConvolutionMethod : std::uint8_t { depthwise, winograd, streamed, patches, sequences };

/// Patches are made for so many elements' worth of pixels at a time, which the last cache holds.
inline constexpr int64_t kSlabElements = int64_t{2} << 20;

/// Nothing where torch's op is faster, or the images must be widened first.
std::optional<ConvolutionMethod> method_for_images(const kernels::ConvolutionShape& shape,
                                                   int64_t groups, at::ScalarType type);

/// The same for sequences, which are images of one row.
std::optional<ConvolutionMethod> method_for_sequences(const kernels::ConvolutionShape& shape,
                                                      int64_t groups, at::ScalarType type);

}  // namespace stoker::ops
