#pragma once

// The kernels that a program calls by name, and the choice of their instruction set.

#include <ATen/core/Tensor.h>

#include <optional>
#include <string>
#include <vector>

namespace stoker {

/// The options of `linear_cross_entropy`, which mean what they do for torch's `cross_entropy`.
struct CrossEntropyOptions {
  int64_t ignore_index = -100;     ///< A target whose row adds nothing to the loss.
  std::string reduction = "mean";  ///< "mean", "sum" or "none".
  double label_smoothing = 0;      ///< From 0 to 1.
};

/// cross_entropy(linear(input, weight, bias), target), computed a few rows at a time so that the
/// logits never all exist. Rows with an ignored target are not computed at all.
///
/// `input` is ... x features, `weight` classes x features, and `target` holds a class for each row
/// of `input`. It works on any device, inside Stoker's scope or not.
at::Tensor linear_cross_entropy(const at::Tensor& input, const at::Tensor& weight,
                                const at::Tensor& target, const at::Tensor& bias = {},
                                const CrossEntropyOptions& options = {});

/// The instruction sets that this CPU can run the kernels with, fastest first.
std::vector<std::string> cpu_variants();

/// Makes every kernel use one instruction set, as STOKER_CPU does. With no name, they choose freely
/// again. Throws c10::ValueError if the CPU cannot run it.
void pin_cpu_variant(const std::optional<std::string>& name);

}  // namespace stoker
