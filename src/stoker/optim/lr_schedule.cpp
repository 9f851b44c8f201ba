#include "stoker/optimizers.h"

namespace stoker {

LRSchedule::LRSchedule(torch::optim::Optimizer& optimizer, Schedule schedule)
    : LRScheduler(optimizer), scheduled_(&optimizer) {
  load_state_dict({std::move(schedule), 0, get_current_lrs()});
}

void LRSchedule::load_state_dict(StateDict state) {
  auto& groups = scheduled_->param_groups();
  Schedule::options().validate(state.schedule);
  at_least(0).check("steps", state.steps);
  TORCH_CHECK_VALUE(state.base_rates.size() == groups.size(), "the schedule has rates for ",
                    state.base_rates.size(), " parameter groups, but the optimizer has ",
                    groups.size(), "; make the schedule after adding every group");
  const std::vector<double> lrs = state.schedule.rates(state.steps, state.base_rates);
  for (size_t i = 0; i < lrs.size(); ++i) groups[i].options().set_lr(lrs[i]);
  state_ = std::move(state);
}

void LRSchedule::advance() {
  if (state_.schedule.rests_at(state_.steps + 1)) return void(++state_.steps);
  load_state_dict({state_.schedule, state_.steps + 1, state_.base_rates});
}

std::vector<double> LRSchedule::get_lrs() {
  if (driver_.expired()) advance();
  return get_current_lrs();
}

}  // namespace stoker
