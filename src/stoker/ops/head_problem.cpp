#include "stoker/ops/head_problem.h"

#include <ATen/TensorOperators.h>

#include "stoker/ops/online_softmax.h"

namespace stoker::ops {
namespace {

/// Zero, or NaN where a value along `dim` is not finite. torch multiplies even a row that does not
/// count by its zero gradient, and an update is skipped on the strength of that.
at::Tensor times_zero(const at::Tensor& input, int64_t dim, at::ScalarType type) {
  return (input.amax(dim) * 0 + input.amin(dim) * 0).to(type);
}

}  // namespace

Labels HeadProblem::computed_labels() const {
  return {labels.targets.index_select(0, schedule.places), labels.class_weights, -1,
          labels.smoothing};
}

ChunkedLoss HeadProblem::chunked(bool trains_weight) const {
  return {head, computed_rows(), computed_labels(), trains_weight};
}

GpuChunkedLoss HeadProblem::on_gpu(bool trains_weight) const {
  return {head, computed_rows(), computed_labels(), trains_weight};
}

at::Tensor HeadProblem::by_whole_rows(bool trains_weight, const at::Tensor& upstream,
                                      const HeadGradients& gradients) const {
  if (schedule.is_by_gpu_kernel) return on_gpu(trains_weight).run(upstream, gradients);
  return losses_from(chunked(trains_weight).by_whole_rows(upstream, gradients), computed_labels(),
                     head.classes());
}

HeadGradients HeadProblem::gradients(WantedOfHead wanted,
                                     c10::function_ref<void(const HeadGradients&)> fill) const {
  HeadGradients result;
  auto& [dx, dw, db] = result;
  if (wanted.dx || wanted.db) {
    const at::Tensor zeros = times_zero(head.input, 1, wide()).index_select(0, rows);
    if (wanted.dx) dx = spread(zeros, rows).expand(head.input.sizes()).contiguous();
    if (wanted.db) db = zeros.sum().expand({head.classes()}).contiguous();
  }
  if (wanted.dw) {
    dw = head.input.new_empty(head.weight.sizes(),
                              schedule.is_by_gpu_kernel ? wide() : head.weight.scalar_type());
  }
  if (schedule.is_worst_case) {
    const int64_t bytes = schedule.is_by_gpu_kernel
                              ? on_gpu(wanted.dw).max_bytes(rows.numel())
                              : chunked(wanted.dw).max_bytes(rows.numel(), wanted.dw || wanted.db);
    const at::Tensor measured = rows.new_empty({bytes}, at::kByte);
  }
  if (computes_any()) {
    fill(result);
  } else if (wanted.dw) {
    dw.zero_();
  }
  if (wanted.dw) dw[0].add_(times_zero(head.input, 0, dw.scalar_type()));
  return result;
}

at::Tensor HeadProblem::spread(const at::Tensor& values, const at::Tensor& chosen) const {
  return values.new_zeros({head.input.size(0)}).index_copy_(0, chosen, values).unsqueeze(1);
}

}  // namespace stoker::ops
