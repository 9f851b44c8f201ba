#pragma once

#include "stoker/distributed.h"

namespace stoker::distributed {

/// Sends each token to its `top_k` experts, which are GELU feed-forward layers, and adds their
/// outputs, weighted by the router's probabilities among those. No token is dropped.
///
/// `router` is experts x width, `up` experts x hidden x width, and `down` experts x width x hidden.
/// If the last two hold only this rank's experts, the tokens go to the others over "ep".
Mixed mix_experts(const at::Tensor& input, const at::Tensor& router, const at::Tensor& up,
                  const at::Tensor& down, int64_t top_k);

/// The three weights of a new layer, as torch's linear layers would start.
std::array<at::Tensor, 3> new_experts(int64_t width, int64_t hidden, int64_t experts,
                                      int64_t top_k);

}  // namespace stoker::distributed
