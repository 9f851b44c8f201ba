#pragma once

// A head's cross-entropy and its gradients, from tiles of the logits. Autograd sees nothing of it.

#include "stoker/ops/cross_entropy.h"
#include "stoker/ops/head.h"

namespace stoker::ops {

/// Of a head's input, weight and bias. Any may be undefined.
struct HeadGradients {
  at::Tensor dx, dw, db;
};

/// Goes through distinct `rows` of a head's input, of which there is at least one. The labels are
/// those rows', with -1 for a target that is ignored.
///
/// Gradients are written into contiguous tensors that the caller gives: of the input, only `rows`;
/// of the weight, all; and that of the bias is added to.
class ChunkedLoss {
 public:
  ChunkedLoss(Head head, at::Tensor rows, Labels labels, bool trains_weight);

  /// Whether `by_whole_rows` pays: if enough rows' logits fit at once to keep the matmuls
  /// efficient.
  bool suits_whole_rows() const;

  /// The most that up to so many of this head's rows take, beyond the gradients.
  int64_t max_bytes(int64_t rows, bool may_keep_whole_rows) const;

  // These two return the rows' totals (see online_softmax.h). `upstream` is one number.

  /// Keeps whole rows of logits, and so has all gradients from three matmuls. With no gradients to
  /// make, it gives the same totals from one.
  at::Tensor by_whole_rows(const at::Tensor& upstream, const HeadGradients& gradients) const;

  /// Keeps one tile. The input's gradient is rescaled whenever a row's largest logit rises.
  at::Tensor online(const at::Tensor& upstream, const at::Tensor& dx) const;

  /// Makes the logits again, for `dw` and `db`. `upstream` is one number, or one for each row.
  void by_classes(const at::Tensor& totals, const at::Tensor& upstream,
                  const HeadGradients& gradients) const;

 private:
  struct Chunk;

  int64_t bytes_for(int64_t height, int64_t kept_classes) const;
  int64_t rows_that_fit(int64_t kept_classes) const;
  int64_t max_rows(int64_t kept_classes) const;
  int64_t max_rows_within_gradient() const;
  int64_t rows_of_first_chunk() const;
  Chunk chunk_at(int64_t top, int64_t height) const;
  at::Tensor slice_of(const at::Tensor& by_class, int64_t first) const;
  at::Tensor whole_rows(const Chunk& chunk, const at::Tensor& upstream,
                        const HeadGradients& gradients, bool is_first) const;
  at::Tensor weighted_sum_of_classes() const;

  Head head_;
  at::Tensor rows_;
  Labels labels_;
  bool trains_weight_;
  at::ScalarType wide_;
  int64_t width_;  ///< Of a tile of classes.
};

}  // namespace stoker::ops
