#pragma once

#include <optional>
#include <string>

#include "stoker/core/state.h"

namespace stoker {

/// How a run is to fit its memory, and what it will then need.
struct TrainingPlan {
  /// What is live at the peak, in bytes.
  struct Parts {
    int64_t weights = 0;  ///< With the buffers.
    int64_t gradients = 0;
    int64_t optimizer = 0;  ///< With any EMA.
    int64_t batch = 0;
    int64_t activations = 0;  ///< Saved for backward.
    int64_t working = 0;      ///< In use by ops, or on its way to the device.

    int64_t total() const {
      return weights + gradients + optimizer + batch + activations + working;
    }
  };

  /// Their product is the batch that was asked for.
  int64_t batch_size = 1;
  int64_t grad_accum_steps = 1;
  bool splits_batch = false;

  /// The first calls of blocks in each forward pass, whose activations would stay longest.
  int64_t recomputed_blocks = 0;
  bool offload_optimizer = false;
  bool offload_weights = false;  ///< And their gradients.
  /// If activations are offloaded, how many bytes of them stay.
  std::optional<int64_t> kept_activation_bytes;
  int64_t prefetch_bytes = 0;  ///< Of weights.

  bool use_amp = false;  ///< True only if mixed precision was asked for, or allowed.
  std::optional<int64_t> budget_bytes;
  Parts parts;
  std::string reason;

  int64_t peak_bytes() const { return parts.total(); }
  bool gradient_checkpointing() const { return recomputed_blocks > 0; }
  bool offload_activations() const { return kept_activation_bytes.has_value(); }
  bool offloads() const { return offload_optimizer || offload_weights || offload_activations(); }

  /// Whether a step would do the same under both.
  bool acts_like(const TrainingPlan& other) const;

  /// The reason, and a line for each part.
  std::string text() const;

  State state_dict() const;
  void load_state_dict(const State& state);
};

}  // namespace stoker
