#include "stoker/optim/ema.h"

#include "stoker/core/options.h"

namespace stoker {
namespace {

double checked(double decay) {
  TORCH_CHECK_VALUE(decay >= 0 && decay <= 1, "an EMA's decay must be from 0 to 1, but got ",
                    decay);
  return decay;
}

}  // namespace

EMA::EMA(const ModelRef& model, double decay, std::optional<at::Device> device)
    : decay_(checked(decay)), averages_(model, "EMA", device) {}

void EMA::set_decay(double decay) { decay_ = checked(decay); }

void EMA::update() {
  if (!driver_.expired()) return;
  averages_.blend(1 - decay_);
  count_update();
}

void EMA::load_state_dict(const State& state) {
  checked(state.decay);
  at_least(0).check("updates", state.updates);
  averages_.load(state.averages);
  decay_ = state.decay;
  updates_ = state.updates;
}

std::shared_ptr<void> EMA::take_over() {
  std::shared_ptr<void> token = driver_.lock();
  if (!token) driver_ = token = std::make_shared<int>();
  return token;
}

}  // namespace stoker
