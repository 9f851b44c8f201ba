#pragma once

// The loss of some rows of a head, whichever way through the logits serves its device.

#include <c10/util/FunctionRef.h>

#include "stoker/ops/chunked_loss.h"
#include "stoker/ops/gpu_chunked_loss.h"

namespace stoker::ops {

/// Which of a head's gradients.
struct WantedOfHead {
  bool dx = false;
  bool dw = false;
  bool db = false;
};

/// Which rows are computed, and how. It is settled once, for both passes.
struct HeadSchedule {
  at::Tensor places;  ///< Among the problem's rows.
  bool is_by_gpu_kernel = false;
  bool is_worst_case = false;  ///< See WorstCaseHeadLossGuard.
};

struct HeadProblem {
  at::ScalarType wide() const { return c10::promoteTypes(head.input.scalar_type(), at::kFloat); }
  bool computes_any() const { return schedule.places.numel() > 0; }

  at::Tensor computed_rows() const { return rows.index_select(0, schedule.places); }
  Labels computed_labels() const;

  ChunkedLoss chunked(bool trains_weight) const;
  GpuChunkedLoss on_gpu(bool trains_weight) const;

  /// Returns the computed rows' losses. Its rounding follows `trains_weight`, and not which
  /// gradients are given. Only a GPU's kernel takes an `upstream` for each row, or none.
  at::Tensor by_whole_rows(bool trains_weight, const at::Tensor& upstream,
                           const HeadGradients& gradients) const;

  /// `fill` writes the share of the computed rows, if there are any.
  HeadGradients gradients(WantedOfHead wanted,
                          c10::function_ref<void(const HeadGradients&)> fill) const;

  /// A column with a value for each row of the input: zero but for the `chosen` ones.
  at::Tensor spread(const at::Tensor& values, const at::Tensor& chosen) const;

  Head head;
  at::Tensor rows;
  Labels labels;  ///< Of `rows`, with -1 for a target that is ignored.
  HeadSchedule schedule;
};

}  // namespace stoker::ops
