#pragma once

#include "stoker/core/options.h"
#include "stoker/core/tree.h"

namespace stoker {

struct LossScaleConfig {
  double initial_scale = 1 << 15;
  int64_t growth_interval = 2000;
  double scale_factor = 2;
  double min_scale = 1;

  static const OptionTable<LossScaleConfig>& options();
  void check_together() const;
};

/// The factor that keeps small fp16 gradients from vanishing. It shrinks whenever they overflow,
/// and grows after `growth_interval` updates in a row without.
class DynamicLossScale {
 public:
  /// Gradients that are all zero would otherwise let it grow until the loss itself overflows.
  static constexpr double kMaxScale = 0x1p48;

  explicit DynamicLossScale(const LossScaleConfig& config = {});

  /// These act on the floating-point leaves. 16-bit ones become fp32, which has room for the
  /// result.
  Tree scale(const Tree& losses) const;
  Tree unscale(const Tree& gradients) const;

  /// Call once for each update, made or skipped.
  void adjust(bool gradients_are_finite);

  double loss_scale() const { return state_.loss_scale; }
  bool is_at_minimum() const { return state_.loss_scale <= config_.min_scale; }
  const LossScaleConfig& config() const { return config_; }

  struct State {
    double loss_scale = 1;
    int64_t clean_updates = 0;  ///< Since the scale last changed.
  };
  const State& state_dict() const { return state_; }
  void load_state_dict(const State& state);

 private:
  LossScaleConfig config_;
  State state_;
};

}  // namespace stoker
