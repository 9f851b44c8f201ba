#pragma once

#include <ATen/core/Tensor.h>

namespace stoker::ops {

inline constexpr auto kChannelsLast = at::MemoryFormat::ChannelsLast;

/// `tensor.contiguous(format)` without autograd. For fp32 images that go between the contiguous and
/// channels-last formats it is several times faster, in a scope with Stoker's kernels.
at::Tensor in_format(const at::Tensor& tensor, at::MemoryFormat format);

}  // namespace stoker::ops
