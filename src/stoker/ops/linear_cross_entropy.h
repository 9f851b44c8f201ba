#pragma once

#include <ATen/core/Tensor.h>

#include <string>

namespace stoker {

struct CrossEntropyOptions {
  int64_t ignore_index = -100;
  std::string reduction = "mean";  ///< Or "sum", or "none".
  double label_smoothing = 0;
};

/// cross_entropy(linear(input, weight, bias), target), computed a few rows at a time so that the
/// logits never all exist. Rows with an ignored target are not computed at all.
///
/// `input` is ... x features, `weight` classes x features, and `target` holds a class for each row
/// of `input`. It works on any device, inside Stoker's scope or not.
at::Tensor linear_cross_entropy(const at::Tensor& input, const at::Tensor& weight,
                                const at::Tensor& target, const at::Tensor& bias = {},
                                const CrossEntropyOptions& options = {});

}  // namespace stoker
