#pragma once

// BatchNorm in training and GroupNorm, on channels-last tensors. They are one computation:
// BatchNorm is GroupNorm with the whole batch as one sample and a group for each channel.

#include <memory>
#include <vector>

#include "stoker/kernels/channelwise.h"
#include "stoker/ops/channels_last.h"
#include "stoker/ops/route.h"

namespace stoker::ops {

struct ChannelGroups {
  static ChannelGroups of_batch(const at::Tensor& x) {
    return {kernels::ChannelShape::of_images(x.numel() / x.size(1), x.size(3), x.size(1)),
            x.size(1)};
  }
  static ChannelGroups of_samples(const at::Tensor& x, int64_t count) {
    return {{x.size(0), x.size(2) * x.size(3), x.size(1)}, count};
  }

  int64_t total() const { return shape.samples * count; }
  int64_t entries() const { return shape.samples * shape.channels; }
  int64_t width() const { return shape.channels / count; }
  double elements() const { return static_cast<double>(shape.rows * width()); }

  kernels::ChannelShape shape;
  int64_t count;  ///< Per sample.
};

/// What turns a norm's input into its output, once the statistics are known.
struct ChannelNorm {
  ChannelNorm(Isa isa, const ChannelGroups& groups);

  Isa isa;
  ChannelGroups groups;
  at::Tensor means, inverses;                  ///< Of each group.
  std::vector<float> centres, scales, shifts;  ///< Of each sample's channels.
};

/// A norm's output, after an activation if there is one.
struct NormOutput final : Recipe {
  NormOutput(std::shared_ptr<const ChannelNorm> norm, at::Tensor input,
             kernels::Nonlinearity activation = {})
      : norm(std::move(norm)), input(std::move(input)), activation(activation) {}

  kernels::Normalisation job() const;
  void write(const at::Tensor& memory) const override;

  std::shared_ptr<const ChannelNorm> norm;
  at::Tensor input;
  kernels::Nonlinearity activation;
};

/// What `upstream`, the gradient of that, becomes on its way back through the activation.
struct NormGradient final : Recipe {
  NormGradient(NormOutput output, at::Tensor upstream)
      : output(std::move(output)), upstream(std::move(upstream)) {}

  /// Takes it on through the norm, to the input. Returns the gradients of the weight and the bias.
  std::pair<at::Tensor, at::Tensor> pass_through_norm(const at::Tensor& weight);
  bool is_of_input() const { return !offsets.empty(); }

  kernels::ChannelGradient job() const;
  void write(const at::Tensor& memory) const override;

  NormOutput output;
  at::Tensor upstream;
  std::shared_ptr<const ChannelSums> known_sums;  ///< Those that the norm needs, or null.
  std::vector<float> gradient_scales, input_scales, offsets;
};

/// While it lives, a norm on this thread leaves its output unwritten, and its recipe here.
struct UnwrittenNormGuard {
  UnwrittenNormGuard();
  ~UnwrittenNormGuard();
  UnwrittenNormGuard(const UnwrittenNormGuard&) = delete;
  UnwrittenNormGuard& operator=(const UnwrittenNormGuard&) = delete;

  std::shared_ptr<const ChannelSums> moments;  ///< Of the norm's input, if they are known.
  std::shared_ptr<const NormOutput> recipe;    ///< Null if the output was written after all.
};

}  // namespace stoker::ops
