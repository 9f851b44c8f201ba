#pragma once

// The update's kernels, in place of torch's own step and clipping in a program's own loop. Each
// gives torch's result to rounding, or else changes nothing, and the caller then goes on to torch.
// They act only in a scope that has kernels, and are counted in its tally.

#include <optional>
#include <span>

#include "stoker/optim/param_state.h"

namespace stoker::optim {

/// The names under which they are counted.
inline constexpr const char* kStepOp = "optimizer_step";
inline constexpr const char* kClipOp = "clip_grad_norm";

/// Steps one group of one of torch's optimizers. State that exists is changed in place.
bool try_to_step(std::span<ParamState> params);

/// For a step that the caller cannot offer. `reason` must be a string literal.
void count_own_step(const char* reason);

/// The L2 norm of all of them together, on their device. Neither this nor the next waits for a GPU.
std::optional<at::Tensor> try_norm(std::span<const at::Tensor> gradients);

/// Scales gradients whose norm is `norm`, so that it is at most `max_norm`.
bool try_to_clip(std::span<const at::Tensor> gradients, const at::Tensor& norm, double max_norm);

}  // namespace stoker::optim
