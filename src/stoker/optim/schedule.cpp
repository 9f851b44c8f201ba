#include <algorithm>
#include <cmath>
#include <numbers>

#include "stoker/core/text.h"
#include "stoker/optimizers.h"

namespace stoker {
namespace {

/// From 1 at a `progress` of 0, to 0 at 1.
double half_cosine(double progress) { return (1 + std::cos(std::numbers::pi * progress)) / 2; }

double learning_rate_at(const Schedule& schedule, double step, double peak) {
  const std::string kind = plain_name(schedule.name);
  auto top = static_cast<double>(schedule.warmup_steps);
  auto end = static_cast<double>(schedule.total_steps.value_or(0));
  if (step < top) return peak * step / top;
  if (kind == "constant") return peak;
  if (kind == "onecycle" && top == 0) {
    top = 0.3 * end - 1;
    end -= 1;
    if (step < top) return std::lerp(peak, peak / 25, half_cosine(step / top));
  }
  const double progress = step < end ? (step - top) / (end - top) : 1;
  return std::lerp(std::min(schedule.min_lr, peak), peak,
                   kind == "linear" ? 1 - progress : half_cosine(progress));
}

}  // namespace

const OptionTable<Schedule>& Schedule::options() {
  static const OptionTable<Schedule> table{{"name", &Schedule::name},
                                           {"warmup_steps", &Schedule::warmup_steps, at_least(0)},
                                           {"total_steps", &Schedule::total_steps, at_least(1)},
                                           {"max_lr", &Schedule::max_lr, at_least(0)},
                                           {"min_lr", &Schedule::min_lr, at_least(0)}};
  return table;
}

std::span<const std::string_view> Schedule::names() {
  static constexpr std::string_view kNames[] = {"constant", "cosine", "linear", "onecycle"};
  return kNames;
}

void Schedule::check_together() const {
  const std::string kind = plain_name(name);
  if (std::ranges::count(names(), kind) == 0) refuse_name("schedule", name, names());
  TORCH_CHECK_VALUE(kind == "constant" || total_steps, "the ", kind,
                    " schedule needs total_steps (in a SchedulerConfig, steps): the number of "
                    "updates in the whole run");
  TORCH_CHECK_VALUE(kind != "constant" || min_lr == 0, "the constant schedule never falls to ",
                    "min_lr (in a SchedulerConfig, learning_rate_end), but got ", min_lr,
                    "; choose 'cosine' or 'linear'");
  TORCH_CHECK_VALUE(warmup_steps <= total_steps.value_or(warmup_steps), "warmup_steps is ",
                    warmup_steps, ", but counts within a total of ", total_steps.value_or(0),
                    " steps; lower it");
}

bool Schedule::rests_at(int64_t steps) const {
  return steps > warmup_steps && plain_name(name) == "constant";
}

std::vector<double> Schedule::rates(int64_t steps, const std::vector<double>& base_rates) const {
  const double highest = base_rates.empty() ? 0 : std::ranges::max(base_rates);
  const double peak = max_lr.value_or(highest);
  TORCH_CHECK_VALUE(min_lr <= peak, "min_lr (in a SchedulerConfig, learning_rate_end) is ", min_lr,
                    ", but the highest rate is ", peak, "; lower it");
  std::vector<double> lrs;
  lrs.reserve(base_rates.size());
  for (const double base : base_rates) {
    const double own_peak = !max_lr ? base : base == highest ? peak : peak * base / highest;
    lrs.push_back(learning_rate_at(*this, static_cast<double>(steps), own_peak));
  }
  return lrs;
}

const OptionTable<SchedulerConfig>& SchedulerConfig::options() {
  using Config = SchedulerConfig;
  static const OptionTable<Config> table{
      {"scheduler_type", &Config::scheduler_type},
      {"learning_rate", &Config::learning_rate, at_least(0)},
      {"learning_rate_end", &Config::learning_rate_end, at_least(0)},
      {"warmup_steps", &Config::warmup_steps, at_least(0)},
      {"steps", &Config::steps, at_least(1)}};
  return table;
}

Schedule SchedulerConfig::schedule() const {
  return Schedule::options().with({.name = scheduler_type.value_or("constant"),
                                   .warmup_steps = warmup_steps.value_or(0),
                                   .total_steps = steps,
                                   .min_lr = learning_rate_end.value_or(0)},
                                  {});
}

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
