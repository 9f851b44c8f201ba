#pragma once

#include <torch/optim/schedulers/lr_scheduler.h>

#include <memory>

#include "stoker/optim/schedule.h"

namespace stoker {

/// A LibTorch scheduler that follows a Schedule. Making it sets the optimizer's first rate.
class LRSchedule final : public torch::optim::LRScheduler {
 public:
  LRSchedule(torch::optim::Optimizer& optimizer, Schedule schedule);

  struct State {
    Schedule schedule;
    int64_t steps = 0;
    std::vector<double> base_rates;
  };
  const State& state_dict() const { return state_; }
  /// Sets the optimizer's rates too, so that the two may be restored in either order.
  void load_state_dict(State state);

  // What follows is for the Accelerator.

  /// `step` does nothing for as long as the result is kept.
  std::shared_ptr<void> take_over();
  void advance();

 private:
  std::vector<double> get_lrs() override;

  torch::optim::Optimizer* scheduled_;
  State state_;
  std::weak_ptr<void> driver_;
};

inline LRSchedule get_scheduler(std::string name, torch::optim::Optimizer& optimizer,
                                int64_t warmup_steps = 0,
                                std::optional<int64_t> total_steps = std::nullopt,
                                std::optional<double> max_lr = std::nullopt, double min_lr = 0) {
  return {optimizer, {std::move(name), warmup_steps, total_steps, max_lr, min_lr}};
}

inline LRSchedule create_cosine_schedule(torch::optim::Optimizer& optimizer, int64_t warmup_steps,
                                         int64_t total_steps) {
  return get_scheduler("cosine", optimizer, warmup_steps, total_steps);
}

}  // namespace stoker
