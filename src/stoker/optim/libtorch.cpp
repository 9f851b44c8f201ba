// LibTorch's optimizers and schedulers, behind the engine's interfaces.

#include <c10/util/Type.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/lbfgs.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/schedulers/lr_scheduler.h>
#include <torch/optim/sgd.h>

#include <algorithm>
#include <typeinfo>

#include "stoker/optim/lr_schedule.h"
#include "stoker/optim/optimizer.h"
#include "stoker/optim/optimizers.h"
#include "stoker/optim/scheduler.h"

namespace stoker {
namespace {

using optim::Slot;
using Slots = std::variant<std::vector<Slot>, optim::NotAdopted>;

/// Any optimizer: it runs its own step.
class AnyOptimizer : public Optimizer {
 public:
  explicit AnyOptimizer(torch::optim::Optimizer& optimizer) : optimizer_(&optimizer) {}

  std::string name() const override {
    // "torch::optim::AdamW" and "stoker::OptimizerOf<stoker::rules::AdamW>" are both "AdamW".
    const std::string qualified = c10::demangle(typeid(*optimizer_).name());
    const std::string last = qualified.substr(qualified.rfind(':') + 1);
    return last.substr(0, last.find('>'));
  }

  std::vector<at::Tensor> parameters() const override {
    std::vector<at::Tensor> all;
    for (const auto& group : optimizer_->param_groups()) {
      all.insert(all.end(), group.params().begin(), group.params().end());
    }
    return all;
  }

  Slots slots() const override { return optim::NotAdopted{"it has no fused form"}; }
  void store(std::span<const Slot> /*slots*/) override {}
  void step() override { optimizer_->step({}); }

  void set_learning_rate(double rate) override {
    for (auto& group : optimizer_->param_groups()) group.options().set_lr(rate);
  }

  torch::optim::Optimizer& wrapped() const { return *optimizer_; }

 private:
  torch::optim::Optimizer* optimizer_;
};

class OwnOptimizer final : public AnyOptimizer {
 public:
  explicit OwnOptimizer(FusedOptimizer& optimizer) : AnyOptimizer(optimizer), own_(&optimizer) {}

  bool is_stokers() const override { return true; }
  Slots slots() const override { return own_->slots(); }
  void store(std::span<const Slot> slots) override { own_->store(slots); }

 private:
  FusedOptimizer* own_;
};

template <class Options, class State>
class AdoptedOptimizer final : public AnyOptimizer {
 public:
  using AnyOptimizer::AnyOptimizer;

  Slots slots() const override {
    std::vector<Slot> slots;
    for (const auto& group : wrapped().param_groups()) {
      const optim::Algorithm algorithm =
          algorithm_of(dynamic_cast<const Options&>(group.options()));
      for (const at::Tensor& parameter : group.params()) {
        if (!parameter.grad().defined()) continue;
        Slot& slot = slots.emplace_back(parameter, algorithm, /*is_torchs=*/true);
        if constexpr (kIsSgd) slot.steps = updates_;
        const auto found = wrapped().state().find(parameter.unsafeGetTensorImpl());
        if (found != wrapped().state().end()) read(dynamic_cast<State&>(*found->second), slot);
      }
    }
    return slots;
  }

  void store(std::span<const Slot> slots) override {
    ++updates_;
    for (const Slot& slot : slots) {
      if (!slot.state[0].defined()) continue;
      auto& state = wrapped().state()[slot.parameter.unsafeGetTensorImpl()];
      if (!state) state = std::make_unique<State>();
      write(slot, dynamic_cast<State&>(*state));
    }
  }

 private:
  static constexpr bool kIsSgd = std::is_same_v<Options, torch::optim::SGDOptions>;
  static constexpr bool kIsRmsProp = std::is_same_v<Options, torch::optim::RMSpropOptions>;

  static optim::Algorithm algorithm_of(const Options& options) {
    if constexpr (kIsSgd) {
      return rules::SGD{.lr = options.lr(),
                        .momentum = options.momentum(),
                        .dampening = options.dampening(),
                        .weight_decay = options.weight_decay(),
                        .nesterov = options.nesterov()};
    } else if constexpr (kIsRmsProp) {
      return rules::RMSProp{.lr = options.lr(),
                            .alpha = options.alpha(),
                            .eps = options.eps(),
                            .weight_decay = options.weight_decay(),
                            .momentum = options.momentum(),
                            .centered = options.centered()};
    } else {
      return rules::AdamW{
          .lr = options.lr(),
          .betas = {std::get<0>(options.betas()), std::get<1>(options.betas())},
          .eps = options.eps(),
          .weight_decay = options.weight_decay(),
          .amsgrad = options.amsgrad(),
          .decoupled_weight_decay = std::is_same_v<Options, torch::optim::AdamWOptions>};
    }
  }

  static void read(const State& state, Slot& slot) {
    if constexpr (kIsSgd) {
      slot.state = {state.momentum_buffer()};
    } else if constexpr (kIsRmsProp) {
      slot.steps = state.step();
      slot.state = {state.square_avg(), state.momentum_buffer(), state.grad_avg()};
    } else {
      slot.steps = state.step();
      slot.state = {state.exp_avg(), state.exp_avg_sq(), state.max_exp_avg_sq()};
    }
  }

  static void write(const Slot& slot, State& state) {
    if constexpr (kIsSgd) {
      state.momentum_buffer(slot.state[0]);
    } else if constexpr (kIsRmsProp) {
      state.step(slot.steps).square_avg(slot.state[0]).momentum_buffer(slot.state[1]);
      state.grad_avg(slot.state[2]);
    } else {
      state.step(slot.steps).exp_avg(slot.state[0]).exp_avg_sq(slot.state[1]);
      state.max_exp_avg_sq(slot.state[2]);
    }
  }

  int64_t updates_ = 0;  ///< Stands in for SGD's steps, which its state has no place for.
};

/// A subclass may have changed the rule, so only the exact types are adopted.
std::shared_ptr<Optimizer> adapt(torch::optim::Optimizer& optimizer) {
  using namespace torch::optim;
  TORCH_CHECK_VALUE(!dynamic_cast<LBFGS*>(&optimizer),
                    "LBFGS evaluates the loss again within its step, which an Accelerator cannot "
                    "do; use another optimizer");
  const std::type_info& type = typeid(optimizer);
  if (type == typeid(AdamW)) {
    return std::make_shared<AdoptedOptimizer<AdamWOptions, AdamWParamState>>(optimizer);
  }
  if (type == typeid(Adam)) {
    return std::make_shared<AdoptedOptimizer<AdamOptions, AdamParamState>>(optimizer);
  }
  if (type == typeid(torch::optim::SGD)) {
    return std::make_shared<AdoptedOptimizer<SGDOptions, SGDParamState>>(optimizer);
  }
  if (type == typeid(RMSprop)) {
    return std::make_shared<AdoptedOptimizer<RMSpropOptions, RMSpropParamState>>(optimizer);
  }
  if (auto* own = dynamic_cast<FusedOptimizer*>(&optimizer))
    return std::make_shared<OwnOptimizer>(*own);
  return std::make_shared<AnyOptimizer>(optimizer);
}

/// LRScheduler::step is not virtual, so a step by hand cannot be ignored. It shows in the count,
/// though, and is then taken back.
class LibTorchScheduler final : public Scheduler {
 public:
  explicit LibTorchScheduler(torch::optim::LRScheduler& scheduler) : scheduler_(&scheduler) {}

  void step() override {
    scheduler_->step();
    count_ = scheduler_->*Protected::kCount;
    rates_ = (scheduler_->*Protected::kRates)();
  }

  void undo_manual_steps(Optimizer& optimizer) override {
    if (rates_.empty() || scheduler_->*Protected::kCount == count_) return;
    scheduler_->*Protected::kCount = count_;
    auto& groups = dynamic_cast<AnyOptimizer&>(optimizer).wrapped().param_groups();
    for (size_t i = 0; i < std::min(groups.size(), rates_.size()); ++i) {
      groups[i].options().set_lr(rates_[i]);
    }
  }

 private:
  struct Protected : torch::optim::LRScheduler {
    static constexpr auto kCount = &Protected::step_count_;
    static constexpr auto kRates = &Protected::get_current_lrs;
  };

  torch::optim::LRScheduler* scheduler_;
  unsigned count_ = 0;
  std::vector<double> rates_;
};

class OwnScheduler final : public Scheduler {
 public:
  explicit OwnScheduler(LRSchedule& schedule) : schedule_(&schedule), hold_(schedule.take_over()) {}

  void step() override { schedule_->advance(); }

 private:
  LRSchedule* schedule_;
  std::shared_ptr<void> hold_;
};

std::shared_ptr<Scheduler> adapt(torch::optim::LRScheduler& scheduler) {
  if (auto* own = dynamic_cast<LRSchedule*>(&scheduler))
    return std::make_shared<OwnScheduler>(*own);
  return std::make_shared<LibTorchScheduler>(scheduler);
}

}  // namespace

OptimizerRef::OptimizerRef(torch::optim::Optimizer& optimizer) : optimizer_(adapt(optimizer)) {}

SchedulerRef::SchedulerRef(torch::optim::LRScheduler& scheduler) : scheduler_(adapt(scheduler)) {}

}  // namespace stoker
