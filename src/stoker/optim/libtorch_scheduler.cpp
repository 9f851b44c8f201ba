// LibTorch's schedulers, behind the engine's interface.

#include <torch/optim/schedulers/lr_scheduler.h>
#include <torch/optim/schedulers/reduce_on_plateau_scheduler.h>
#include <torch/optim/schedulers/step_lr.h>

#include "stoker/optim/optimizer.h"
#include "stoker/optimizers.h"

namespace stoker {
namespace {

using Plateau = torch::optim::ReduceLROnPlateauScheduler;

/// Steps, and returns what restores the scheduler and those learning rates that nobody has set
/// since.
std::function<void()> step_with_undo(Scheduler& scheduler, Optimizer& optimizer) {
  const State before = scheduler.state_dict();
  const std::vector<double> old_lrs = optimizer.learning_rates();
  scheduler.step();
  return [=, &scheduler, &optimizer, new_lrs = optimizer.learning_rates()] {
    scheduler.undo_manual_steps(optimizer);
    std::vector<double> lrs = optimizer.learning_rates();
    for (size_t i = 0; i < std::min(lrs.size(), new_lrs.size()); ++i) {
      if (lrs[i] == new_lrs[i]) lrs[i] = old_lrs[i];
    }
    scheduler.load_state_dict(before);
    optimizer.set_learning_rates(lrs);
  };
}

/// LRScheduler::step is not virtual, so a step by hand cannot be ignored. It shows in the count,
/// though, and is then taken back.
class LibTorchScheduler final : public Scheduler {
 public:
  explicit LibTorchScheduler(torch::optim::LRScheduler& scheduler) : scheduler_(&scheduler) {}

  std::string name() const override { return optim::class_name(*scheduler_); }

  bool usually_counts_epochs() const override {
    return dynamic_cast<torch::optim::StepLR*>(scheduler_) != nullptr;
  }

  void step() override {
    scheduler_->step();
    note_position();
  }

  bool can_step_tentatively() const override { return true; }
  std::function<void()> step_tentatively(Optimizer& optimizer) override {
    return [this, take_back = step_with_undo(*this, optimizer)] {
      take_back();
      note_position();
    };
  }

  void undo_manual_steps(Optimizer& optimizer) override {
    if (lrs_.empty() || count() == count_) return;
    count() = count_;
    std::vector<double> lrs = optimizer.learning_rates();
    std::copy_n(lrs_.begin(), std::min(lrs.size(), lrs_.size()), lrs.begin());
    optimizer.set_learning_rates(lrs);
  }

  State state_dict() const override { return State::Dict{{"last_epoch", int64_t{count()}}}; }

  void load_state_dict(const State& state) override {
    count() = state["last_epoch"].count();
    lrs_.clear();
  }

 private:
  struct Protected : torch::optim::LRScheduler {
    static constexpr auto kCount = &Protected::step_count_;
    static constexpr auto kLrs = &Protected::get_current_lrs;
  };

  unsigned& count() const { return scheduler_->*Protected::kCount; }

  void note_position() {
    count_ = count();
    lrs_ = (scheduler_->*Protected::kLrs)();
  }

  torch::optim::LRScheduler* scheduler_;
  unsigned count_ = 0;
  std::vector<double> lrs_;
};

/// A plateau scheduler's mode is private, and only an explicit instantiation may name it.
Plateau::SchedulerMode mode_of(const Plateau& scheduler);

template <auto kMode>
struct ModeReader {
  friend Plateau::SchedulerMode mode_of(const Plateau& scheduler) { return scheduler.*kMode; }
};
template struct ModeReader<&Plateau::mode>;

/// Its state is private. So the values that it was stepped on are kept, and loading steps a copy of
/// the scheduler as it was handed in through them.
class PlateauScheduler final : public Scheduler {
 public:
  explicit PlateauScheduler(Plateau& scheduler) : scheduler_(&scheduler), as_given_(scheduler) {
    TORCH_CHECK_TYPE(typeid(scheduler) == typeid(Plateau), optim::class_name(scheduler),
                     " derives from ReduceLROnPlateauScheduler, and so cannot be restored; "
                     "implement stoker::Scheduler instead");
  }

  std::string name() const override { return "ReduceLROnPlateauScheduler"; }
  bool follows_metric() const override { return true; }
  std::optional<std::string> mode() const override {
    return mode_of(*scheduler_) == Plateau::min ? "min" : "max";
  }
  void step_on(double value) override {
    scheduler_->step(static_cast<float>(values_.emplace_back(value)));
  }
  State state_dict() const override { return State::Dict{{"values", State::of(values_)}}; }

  void load_state_dict(const State& state) override {
    const std::vector<double> values = state["values"].numbers();
    std::destroy_at(scheduler_);
    std::construct_at(scheduler_, as_given_);
    values_.clear();
    for (const double value : values) step_on(value);
  }

 private:
  Plateau* scheduler_;
  Plateau as_given_;
  std::vector<double> values_;
};

class OwnScheduler final : public Scheduler {
 public:
  explicit OwnScheduler(LRSchedule& schedule)
      : schedule_(&schedule), takeover_(schedule.take_over()) {}

  std::string name() const override { return "LRSchedule"; }
  void step() override { schedule_->advance(); }
  bool can_step_tentatively() const override { return true; }
  std::function<void()> step_tentatively(Optimizer& optimizer) override {
    return step_with_undo(*this, optimizer);
  }
  void refresh_learning_rates() override { schedule_->load_state_dict(schedule_->state_dict()); }

  State state_dict() const override {
    const LRSchedule::StateDict& state = schedule_->state_dict();
    return State::Dict{{"schedule", State::of(Schedule::options().values_of(state.schedule))},
                       {"last_epoch", state.steps},
                       {"base_lrs", State::of(state.base_rates)}};
  }

  void load_state_dict(const State& state) override {
    OptionValues values;
    for (const auto& [name, value] : state["schedule"].dict())
      values.emplace_back(name, value.option());
    schedule_->load_state_dict({Schedule::options().with({}, values), state["last_epoch"].count(),
                                state["base_lrs"].numbers()});
  }

 private:
  LRSchedule* schedule_;
  TakeoverGuard takeover_;
};

std::shared_ptr<Scheduler> adapt(torch::optim::LRScheduler& scheduler) {
  if (auto* own = dynamic_cast<LRSchedule*>(&scheduler))
    return std::make_shared<OwnScheduler>(*own);
  return std::make_shared<LibTorchScheduler>(scheduler);
}

}  // namespace

SchedulerRef::SchedulerRef(torch::optim::LRScheduler& scheduler) : scheduler_(adapt(scheduler)) {}

SchedulerRef::SchedulerRef(Plateau& scheduler)
    : scheduler_(std::make_shared<PlateauScheduler>(scheduler)) {}

}  // namespace stoker
