#include "stoker/optim/averages.h"

namespace stoker {
namespace {

double checked(double decay) {
  TORCH_CHECK_VALUE(decay >= 0 && decay <= 1, "an EMA's decay must be from 0 to 1, but got ",
                    decay);
  return decay;
}

}  // namespace

EMA::EMA(const ModelRef& model, double decay, std::optional<at::Device> device, bool warmup)
    : decay_(checked(decay)),
      warmup_(warmup),
      averages_(std::make_unique<optim::Averages>(model, "EMA", device)) {}

EMA::~EMA() = default;

void EMA::set_decay(double decay) { decay_ = checked(decay); }

double EMA::one_minus_decay() const {
  const auto number = static_cast<double>(updates_ + 1);
  return 1 - (warmup_ ? std::min(decay_, (1 + number) / (10 + number)) : decay_);
}

void EMA::update() {
  if (!driver_.expired()) return;
  averages_->update(one_minus_decay());
  count_update();
}

EMA::StateDict EMA::state_dict() const { return {decay_, updates_, averages_->tensors(), warmup_}; }

void EMA::load_state_dict(const StateDict& state) {
  checked(state.decay);
  at_least(0).check("updates", state.updates);
  averages_->load(state.averages);
  decay_ = state.decay;
  updates_ = state.updates;
  warmup_ = state.warmup;
}

}  // namespace stoker
