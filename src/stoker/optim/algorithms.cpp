#include "stoker/optim/algorithms.h"

#include <array>
#include <cmath>

namespace stoker::optim {
namespace {

template <bool AmsGrad>
kernels::AdamRule<AmsGrad> adam_rule(const Adam& adam, double step) {
  const double coupled = adam.decoupled_weight_decay ? 0 : adam.weight_decay;
  const double decoupled = adam.decoupled_weight_decay ? adam.weight_decay : 0;
  return {.direction = adam.maximize ? -1.0F : 1.0F,
          .coupled_decay = static_cast<float>(coupled),
          .weight_factor = static_cast<float>(1 - adam.lr * decoupled),
          .one_minus_beta1 = static_cast<float>(1 - adam.beta1),
          .beta2 = static_cast<float>(adam.beta2),
          .one_minus_beta2 = static_cast<float>(1 - adam.beta2),
          .step_size = static_cast<float>(adam.lr / (1 - std::pow(adam.beta1, step))),
          .root_correction = static_cast<float>(1 / std::sqrt(1 - std::pow(adam.beta2, step))),
          .eps = static_cast<float>(adam.eps)};
}

template <bool Momentum>
kernels::SgdRule<Momentum> sgd_rule(const Sgd& sgd, bool is_first) {
  return {.direction = sgd.maximize ? -1.0F : 1.0F,
          .weight_decay = static_cast<float>(sgd.weight_decay),
          .lr = static_cast<float>(sgd.lr),
          .momentum = static_cast<float>(sgd.momentum),
          .gradient_share = static_cast<float>(is_first ? 1 : 1 - sgd.dampening),
          .nesterov = sgd.nesterov};
}

}  // namespace

std::span<const char* const> Adam::state_names() const {
  static constexpr std::array kNames{"exp_avg", "exp_avg_sq", "max_exp_avg_sq"};
  return std::span(kNames).first(amsgrad ? 3 : 2);
}

kernels::Rule Adam::rule(int64_t steps_taken) const {
  const auto step = static_cast<double>(steps_taken + 1);
  if (amsgrad) return adam_rule<true>(*this, step);
  return adam_rule<false>(*this, step);
}

std::span<const char* const> Sgd::state_names() const {
  static constexpr std::array kNames{"momentum_buffer"};
  return std::span(kNames).first(momentum != 0 ? 1 : 0);
}

kernels::Rule Sgd::rule(int64_t steps_taken) const {
  if (momentum != 0) return sgd_rule<true>(*this, steps_taken == 0);
  return sgd_rule<false>(*this, steps_taken == 0);
}

std::span<const char* const> state_names(const Algorithm& algorithm) {
  return std::visit([](const auto& settings) { return settings.state_names(); }, algorithm);
}

bool counts_steps(const Algorithm& algorithm) {
  return std::visit([](const auto& settings) { return settings.kCountsSteps; }, algorithm);
}

}  // namespace stoker::optim
