#pragma once

#include "stoker/averages.h"
#include "stoker/core/host.h"
#include "stoker/optim/optimizer.h"

namespace stoker::memory {

/// The bytes that a run holds from one step to the next, and how many of them could be offloaded.
struct StaticMemory {
  int64_t weights = 0;  ///< With the buffers.
  int64_t movable_weights = 0;
  int64_t largest_weight = 0;
  int64_t gradients = 0;  ///< If every trainable weight gets one.
  int64_t state = 0;      ///< The optimizer's, and the EMA's.
  int64_t movable_state = 0;
  int64_t update_scratch = 0;
  /// Whether the optimizer has no state yet, and Stoker does not know its rule.
  bool is_state_guessed = false;
};

/// What is trained, as the planner needs it.
struct TrainState {
  ModelRef model;
  OptimizerRef optimizer;
  EMA* ema;
  at::Device device;
  std::shared_ptr<Host> host;
  bool fuses_update;

  /// Needs no memory, and works out the optimizer's state before there is any.
  StaticMemory static_memory() const;

  /// One for each trainable weight, or nothing if the optimizer must run its own step.
  std::optional<std::vector<optim::ParamState>> param_states() const;

  /// Live: the optimizer's, but for scalars, and the EMA's.
  std::vector<at::Tensor> state_tensors() const;

  /// The weights, gradients and state that take up the device now.
  int64_t resident_bytes() const;
};

/// Of those that need a gradient.
int64_t trainable_bytes(std::span<const at::Tensor> parameters);

int64_t resident_bytes(std::vector<at::Tensor> tensors, at::Device device);

}  // namespace stoker::memory
