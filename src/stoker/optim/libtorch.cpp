// LibTorch's optimizers and schedulers, behind the engine's interfaces.

#include <c10/util/Type.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/lbfgs.h>
#include <torch/optim/schedulers/lr_scheduler.h>
#include <torch/optim/sgd.h>

#include <algorithm>
#include <typeinfo>

#include "stoker/optim/optimizer.h"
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
    const std::string qualified = c10::demangle(typeid(*optimizer_).name());
    return qualified.substr(qualified.rfind(':') + 1);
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

  torch::optim::Optimizer& wrapped() const { return *optimizer_; }

 private:
  torch::optim::Optimizer* optimizer_;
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
        Slot& slot = slots.emplace_back(Slot{parameter, algorithm});
        const auto found = wrapped().state().find(parameter.unsafeGetTensorImpl());
        if (found != wrapped().state().end()) read(dynamic_cast<State&>(*found->second), slot);
      }
    }
    return slots;
  }

  void store(std::span<const Slot> slots) override {
    for (const Slot& slot : slots) {
      if (optim::state_names(slot.algorithm).empty()) continue;
      auto& state = wrapped().state()[slot.parameter.unsafeGetTensorImpl()];
      if (!state) state = std::make_unique<State>();
      write(slot, dynamic_cast<State&>(*state));
    }
  }

 private:
  static constexpr bool kIsSgd = std::is_same_v<Options, torch::optim::SGDOptions>;

  static optim::Algorithm algorithm_of(const Options& options) {
    if constexpr (kIsSgd) {
      return optim::Sgd{.lr = options.lr(),
                        .momentum = options.momentum(),
                        .dampening = options.dampening(),
                        .weight_decay = options.weight_decay(),
                        .nesterov = options.nesterov()};
    } else {
      return optim::Adam{
          .lr = options.lr(),
          .beta1 = std::get<0>(options.betas()),
          .beta2 = std::get<1>(options.betas()),
          .eps = options.eps(),
          .weight_decay = options.weight_decay(),
          .decoupled_weight_decay = std::is_same_v<Options, torch::optim::AdamWOptions>,
          .amsgrad = options.amsgrad()};
    }
  }

  static void read(const State& state, Slot& slot) {
    if constexpr (kIsSgd) {
      slot.state = {state.momentum_buffer()};
    } else {
      slot.steps = state.step();
      slot.state = {state.exp_avg(), state.exp_avg_sq(), state.max_exp_avg_sq()};
    }
  }

  static void write(const Slot& slot, State& state) {
    if constexpr (kIsSgd) {
      state.momentum_buffer(slot.state[0]);
    } else {
      state.step(slot.steps).exp_avg(slot.state[0]).exp_avg_sq(slot.state[1]);
      state.max_exp_avg_sq(slot.state[2]);
    }
  }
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
  if (type == typeid(SGD)) {
    return std::make_shared<AdoptedOptimizer<SGDOptions, SGDParamState>>(optimizer);
  }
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

}  // namespace

OptimizerRef::OptimizerRef(torch::optim::Optimizer& optimizer) : optimizer_(adapt(optimizer)) {}

SchedulerRef::SchedulerRef(torch::optim::LRScheduler& scheduler)
    : scheduler_(std::make_shared<LibTorchScheduler>(scheduler)) {}

}  // namespace stoker
