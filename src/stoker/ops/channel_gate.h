#pragma once

#include <ATen/core/Tensor.h>

namespace stoker::ops {

/// `sum({0, 2, 3})` of plain channels-last images in fp32, as for a bias's gradient.
at::Tensor sum_over_pixels(const at::Tensor& images);

}  // namespace stoker::ops
