#pragma once

// How deferred logits are made, viewed and copied. See deferred.h for what they are.

#include "stoker/dispatch/deferred_tensor.h"
#include "stoker/ops/deferred_group.h"

namespace stoker::ops {

using dispatch::as_unfilled, dispatch::has_known_history, dispatch::note_history,
    dispatch::unfilled;

/// Which logits a storage is to hold. Their order is outer rows x classes x inner rows.
struct LogitMap {
  /// The head's row for each place in the tensor's other dimensions, in order. Nothing unless `dim`
  /// runs through all the classes.
  std::optional<std::vector<int64_t>> rows_of(const at::Tensor& tensor, int64_t dim) const;

  /// The map of a dense copy of the tensor that has these strides.
  std::optional<LogitMap> of_copy(const at::Tensor& tensor, at::IntArrayRef strides) const;

  std::shared_ptr<DeferredGroup> group;
  int64_t classes = 0;
  int64_t class_stride = 1;
  std::vector<int64_t> rows;
  bool has_bias = false;
  at::Tensor added_bias;  ///< One that came after the head's matmul.
  bool is_log_softmax = false;
};

/// Deferred logits over a tensor from `unfilled`, with no history.
at::Tensor deferred(const at::Tensor& unfilled, LogitMap map);

/// Null unless the tensor is intercepted, and is or was deferred.
LogitMap* map_of(const at::Tensor& tensor);

}  // namespace stoker::ops
