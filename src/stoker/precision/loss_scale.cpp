#include <ATen/TensorOperators.h>

#include <algorithm>

#include "stoker/core/tensors.h"
#include "stoker/precision.h"

namespace stoker {
namespace {

Tree times(const Tree& tree, double factor) {
  return tree.map([=](const at::Tensor& tensor) {
    return tensor.is_floating_point() || tensor.is_complex() ? widened(tensor) * factor : tensor;
  });
}

void check_scale(const char* name, double scale, double least) {
  TORCH_CHECK_VALUE(scale >= least && scale <= DynamicLossScale::kMaxScale, name,
                    " must be from min_scale (", least, ") to 2^48, but got ", scale);
}

}  // namespace

const OptionTable<LossScaleConfig>& LossScaleConfig::options() {
  using Config = LossScaleConfig;
  static const OptionTable<Config> table{{"initial_scale", &Config::initial_scale, above(0)},
                                         {"growth_interval", &Config::growth_interval, at_least(1)},
                                         {"scale_factor", &Config::scale_factor, above(1)},
                                         {"min_scale", &Config::min_scale, above(0)}};
  return table;
}

void LossScaleConfig::check_together() const {
  check_scale("initial_scale", initial_scale, min_scale);
}

DynamicLossScale::DynamicLossScale(const LossScaleConfig& config)
    : config_(config), state_{config.initial_scale} {
  LossScaleConfig::options().validate(config);
}

Tree DynamicLossScale::scale(const Tree& losses) const { return times(losses, loss_scale()); }

Tree DynamicLossScale::unscale(const Tree& gradients) const {
  return times(gradients, 1 / loss_scale());
}

void DynamicLossScale::adjust(bool gradients_are_finite) {
  if (!gradients_are_finite) {
    state_ = {std::max(loss_scale() / config_.scale_factor, config_.min_scale)};
  } else if (++state_.clean_updates >= config_.growth_interval) {
    state_ = {std::min(loss_scale() * config_.scale_factor, kMaxScale)};
  }
}

void DynamicLossScale::load_state_dict(const StateDict& state) {
  check_scale("loss_scale", state.loss_scale, config_.min_scale);
  at_least(0).check("clean_updates", state.clean_updates);
  state_ = state;
}

}  // namespace stoker
