#pragma once

// Attention on tensors, without autograd.

#include <ATen/core/Tensor.h>

#include <array>
#include <optional>

#include "stoker/hardware/cpu.h"
#include "stoker/kernels/dropout.h"

namespace stoker::ops {

/// A mask, as the kernel takes it. Either tensor may be undefined.
struct AttentionMask {
  /// Reads a bool or additive mask that has been expanded to samples x heads x queries x keys.
  static AttentionMask from(Isa isa, const at::Tensor& mask);

  at::Tensor visible;  ///< Samples x heads x query blocks x keys, a bit for each query.
  at::Tensor bias;     ///< The mask itself, if it does more than hide keys.
};

struct AttentionSettings {
  double scale = 1;
  bool causal = false;
  kernels::RandomBits kept;
  float keep_scale = 0;          ///< 0 for no dropout.
  Isa features = Isa::portable;  ///< Those that may multiply.
};

/// q, k and v are samples x heads x positions x size, and have the type of their output and
/// gradients.
struct AttentionCall {
  at::Tensor q, k, v;
  AttentionMask mask;
  AttentionSettings settings;

  /// Fills `output`, and returns the normalisers that `backward` needs.
  at::Tensor forward(Isa isa, const at::Tensor& output) const;

  /// The gradients of q, k, v and, if it is wanted, of the bias as it is expanded.
  std::array<at::Tensor, 4> backward(Isa isa, const at::Tensor& gradient, const at::Tensor& output,
                                     const at::Tensor& normalisers, bool wants_bias) const;

  /// The same gradients, from torch's differentiable ops. All must be fp32.
  std::array<at::Tensor, 4> backward_by_torch(Isa isa, const at::Tensor& gradient) const;
};

std::optional<Isa> attention_isa();

}  // namespace stoker::ops
