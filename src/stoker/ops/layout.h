#pragma once

#include <ATen/core/Tensor.h>

namespace stoker::ops {

inline constexpr auto kChannelsLast = at::MemoryFormat::ChannelsLast;

/// `tensor.contiguous(format)` without autograd. For images that go between the contiguous and
/// channels-last formats it is several times faster, in a scope with Stoker's kernels.
at::Tensor in_format(const at::Tensor& tensor, at::MemoryFormat format);

/// Gives a new result, whose memory is in the order of `format`, that format's very strides. Sizes
/// of 1 leave a choice, and later ops take their own format from it.
at::Tensor with_strides_of(at::MemoryFormat format, at::Tensor result);

}  // namespace stoker::ops
