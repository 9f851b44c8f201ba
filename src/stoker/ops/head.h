#pragma once

// A linear layer whose result is made later, or only in parts: its arithmetic and its history.

#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/function.h>

#include <array>

namespace stoker::ops {

/// The operands, whose history is not used. The input is rows x features, and has the logits' type.
/// The others are rounded to that as they are read. The bias may be undefined.
struct Head {
  int64_t classes() const { return weight.size(0); }
  int64_t features() const { return weight.size(1); }

  /// Fills contiguous `logits` with those of `rows` of the input, for the classes from `first` on.
  void logits_into(const at::Tensor& logits, const at::Tensor& rows, int64_t first = 0) const;

  /// Whether Stoker's kernel does its matmuls.
  bool has_kernel() const;

  at::Tensor input, weight, bias;
};

/// c = a b, or with `accumulate`, c += a b, on any device. `b` is rounded to the type of `a`.
/// `c` is contiguous.
void head_matmul(const at::Tensor& c, const at::Tensor& a, const at::Tensor& b,
                 bool accumulate = false);

// Each of these gives `result` the history of an op, without reading or writing it. Their nodes do
// nothing unless a gradient reaches them.

/// Of linear(input, weight, bias). `rounded` is the matrix `input` in the type of the result.
at::Tensor with_linear_history(const at::Tensor& result, const at::Tensor& input,
                               const at::Tensor& rounded, const at::Tensor& weight,
                               const at::Tensor& bias);

/// Of a copy of `source`, or of its sum with a bias. `result` may be `source` itself.
at::Tensor with_copy_history(const at::Tensor& result, const at::Tensor& source,
                             const at::Tensor& bias = {});

at::Tensor with_log_softmax_history(const at::Tensor& result, const at::Tensor& source,
                                    int64_t dim);

// These take the edge of logits whose history is all of the kinds above, and views.

/// Where the gradients of the head's input, weight and bias go.
std::array<torch::autograd::Edge, 3> edges_of_operands(torch::autograd::Edge logits);

/// Whether a hook or the running backward pass wants the gradient of the logits, in any form that
/// they have had.
bool is_gradient_observed(torch::autograd::Edge logits);

}  // namespace stoker::ops
