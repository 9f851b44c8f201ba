#pragma once

// The two passes of an update, cut into launches for a GPU. Nothing here waits for it.

#include <ATen/core/Tensor.h>

#include <span>

#include "stoker/kernels/update.h"

namespace stoker::optim {

/// What the first pass of an update finds: the gradient norm, and whether to step at all.
struct ClipResult {
  /// Reads a copy on the CPU of what `grad_norm_on_cuda` gave.
  static ClipResult from(const at::Tensor& on_cpu);

  double norm = 0;
  std::optional<int64_t> not_finite;  ///< The number of a tensor that is not.
};

/// The first pass, over tensors of one GPU that suit the kernel. The result is on that GPU.
at::Tensor grad_norm_on_cuda(std::span<const at::Tensor> gradients, double gradient_scale = 1,
                             double max_norm = 0);

/// The second pass. A `clip_result` takes the place of the job's scale, and may forbid the whole
/// step.
void update_on_cuda(c10::Device device, const kernels::FusedUpdate& job,
                    const at::Tensor& clip_result = {});

/// Scales fp32 gradients in place so that their norm is at most `max_norm`. `norm` is one float on
/// their GPU.
void clip_on_cuda(std::span<const at::Tensor> gradients, const at::Tensor& norm, double max_norm);

/// A clip result's norm, as a double on its GPU.
at::Tensor norm_in(const at::Tensor& clip_result);

/// Whether a clip result allows the step, as a flag on its GPU.
at::Tensor allows_step(const at::Tensor& clip_result);

}  // namespace stoker::optim
