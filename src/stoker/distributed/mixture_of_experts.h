#pragma once

#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

#include "stoker/distributed/experts.h"

namespace stoker::distributed {

/// A top-k mixture of feed-forward experts, which a mesh with "ep" spreads over its ranks.
class MixtureOfExpertsImpl : public torch::nn::Module {
 public:
  MixtureOfExpertsImpl(int64_t d_model, int64_t d_hidden, int64_t num_experts, int64_t top_k = 2)
      : top_k_(top_k) {
    const auto weights = new_experts(d_model, d_hidden, num_experts, top_k);
    router = register_parameter("router", weights[0]);
    experts_up = register_parameter("experts_up", weights[1]);
    experts_down = register_parameter("experts_down", weights[2]);
  }

  at::Tensor forward(const at::Tensor& input) { return mix(input).output; }

  /// With the loss that keeps the experts evenly used.
  Mixed mix(const at::Tensor& input) const {
    return mix_experts(input, router, experts_up, experts_down, top_k_);
  }

  at::Tensor router;
  at::Tensor experts_up;
  at::Tensor experts_down;

 private:
  int64_t top_k_;
};

TORCH_MODULE(MixtureOfExperts);

}  // namespace stoker::distributed
