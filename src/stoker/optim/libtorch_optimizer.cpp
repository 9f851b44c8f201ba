// LibTorch's optimizers, behind the engine's interface.

#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/lbfgs.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <algorithm>
#include <typeinfo>

#include "stoker/core/class_name.h"
#include "stoker/optim/libtorch_archive.h"
#include "stoker/optim/optimizer.h"
#include "stoker/optim/optimizers.h"
#include "stoker/optim/rule_state.h"

namespace stoker {
namespace {

using optim::ParamState;
using Slots = std::variant<std::vector<ParamState>, optim::NotAdopted>;

/// Any optimizer: it runs its own step.
class AnyOptimizer : public Optimizer {
 public:
  explicit AnyOptimizer(torch::optim::Optimizer& optimizer) : optimizer_(&optimizer) {}

  std::string name() const override { return class_name(*optimizer_); }

  bool normalises_step() const override {
    return optim::names_normalising_rule(name()) || dynamic_cast<torch::optim::Adam*>(optimizer_) ||
           dynamic_cast<torch::optim::AdamW*>(optimizer_) ||
           dynamic_cast<torch::optim::RMSprop*>(optimizer_);
  }

  std::vector<at::Tensor> parameters() const override {
    std::vector<at::Tensor> all;
    for (const auto& group : optimizer_->param_groups()) {
      all.insert(all.end(), group.params().begin(), group.params().end());
    }
    return all;
  }

  std::vector<int64_t> group_sizes() const override {
    std::vector<int64_t> sizes;
    for (const auto& group : optimizer_->param_groups())
      sizes.push_back(std::ssize(group.params()));
    return sizes;
  }

  void add_group(const std::vector<at::Tensor>& parameters) override {
    optimizer_->add_param_group(parameters);
  }

  void remove_last_group() override {
    for (const at::Tensor& parameter : optimizer_->param_groups().back().params()) {
      optimizer_->state().erase(parameter.unsafeGetTensorImpl());
    }
    optimizer_->param_groups().pop_back();
  }

  Slots slots() const override { return optim::NotAdopted{"it has no fused form"}; }
  void store(std::span<const ParamState> /*slots*/) override {}
  void step() override { optimizer_->step({}); }

  std::vector<double> learning_rates() const override {
    std::vector<double> rates;
    for (const auto& group : optimizer_->param_groups()) rates.push_back(group.options().get_lr());
    return rates;
  }

  void set_learning_rates(const std::vector<double>& rates) override {
    auto rate = rates.begin();
    for (auto& group : optimizer_->param_groups()) group.options().set_lr(*rate++);
  }

  State state_dict() const override {
    State::List groups;
    for (const auto& group : optimizer_->param_groups()) {
      groups.emplace_back(
          State::Dict{{"lr", group.options().get_lr()}, {"params", std::ssize(group.params())}});
    }
    return State::Dict{{"kind", "LibTorch's " + name()},
                       {"param_groups", std::move(groups)},
                       {"state", State::List()},
                       {"opaque", optim::archived_state(*optimizer_)}};
  }

  void load_state_dict(const State& state) override {
    optim::load_archived_state(*optimizer_, state["opaque"], parameters().front().device());
    std::vector<double> rates;
    for (const State& group : state["param_groups"].list()) rates.push_back(group["lr"].number());
    set_learning_rates(rates);
  }

  torch::optim::Optimizer& wrapped() const { return *optimizer_; }

 private:
  torch::optim::Optimizer* optimizer_;
};

/// An optimizer whose rule is one of the fused update's. Its saved state is the same as Python's.
class RuledOptimizer : public AnyOptimizer {
 public:
  using AnyOptimizer::AnyOptimizer;

  bool normalises_step() const final { return !std::holds_alternative<rules::SGD>(algorithm(0)); }
  Slots slots() const final { return slots_of(/*all=*/false); }

  State state_dict() const final {
    State::List groups;
    for (const auto& group : wrapped().param_groups()) {
      State options = State::of(optim::options_of(algorithm(groups.size())));
      options.set("params", std::ssize(group.params()));
      groups.push_back(std::move(options));
    }
    State::List states;
    for (const ParamState& slot : slots_of(/*all=*/true)) states.push_back(optim::state_of(slot));
    return State::Dict{{"kind", std::string(optim::name_of(algorithm(0)))},
                       {"param_groups", std::move(groups)},
                       {"state", std::move(states)}};
  }

  void load_state_dict(const State& state) override {
    const State::List& groups = state["param_groups"].list();
    for (size_t i = 0; i < groups.size(); ++i) {
      set_algorithm(i, optim::with_saved_options(algorithm(i), groups[i]));
    }
    wrapped().state().clear();
    std::vector<ParamState> stepped;
    auto saved = state["state"].list().begin();
    for (ParamState& slot : slots_of(/*all=*/true)) {
      if (const State& own = *saved++; !own.is_none()) {
        optim::load_slot(stepped.emplace_back(std::move(slot)), own);
      }
    }
    store(stepped);
  }

 private:
  virtual optim::Algorithm algorithm(size_t group) const = 0;
  virtual void set_algorithm(size_t group, const optim::Algorithm& algorithm) = 0;
  virtual std::vector<ParamState> slots_of(bool all) const = 0;
};

class OwnOptimizer final : public RuledOptimizer {
 public:
  explicit OwnOptimizer(FusedOptimizer& optimizer) : RuledOptimizer(optimizer), own_(&optimizer) {}

  bool is_stokers() const override { return true; }
  void store(std::span<const ParamState> slots) override { own_->store(slots); }

 private:
  optim::Algorithm algorithm(size_t group) const override { return own_->algorithm(group); }
  std::vector<ParamState> slots_of(bool all) const override { return own_->slots(all); }

  void set_algorithm(size_t group, const optim::Algorithm& algorithm) override {
    own_->algorithm(group) = algorithm;
  }

  FusedOptimizer* own_;
};

template <class Options, class TorchState>
class AdoptedOptimizer final : public RuledOptimizer {
 public:
  using RuledOptimizer::RuledOptimizer;

  void load_state_dict(const State& state) override {
    RuledOptimizer::load_state_dict(state);
    updates_ = 0;
    for (const State& own : state["state"].list()) {
      if (const State* steps = own.find("step")) updates_ = std::max(updates_, steps->count());
    }
  }

  void store(std::span<const ParamState> slots) override {
    if (!slots.empty()) updates_ = slots.front().steps;
    for (const ParamState& slot : slots) {
      if (!slot.state[0].defined()) continue;
      auto& state = wrapped().state()[slot.parameter.unsafeGetTensorImpl()];
      if (!state) state = std::make_unique<TorchState>();
      write(slot, dynamic_cast<TorchState&>(*state));
    }
  }

 private:
  static constexpr bool kIsSgd = std::is_same_v<Options, torch::optim::SGDOptions>;
  static constexpr bool kIsRmsProp = std::is_same_v<Options, torch::optim::RMSpropOptions>;

  Options& options_of(size_t group) const {
    return dynamic_cast<Options&>(wrapped().param_groups()[group].options());
  }

  std::vector<ParamState> slots_of(bool all) const override {
    std::vector<ParamState> slots;
    for (size_t i = 0; i < wrapped().param_groups().size(); ++i) {
      const optim::Algorithm settings = algorithm(i);
      for (const at::Tensor& parameter : wrapped().param_groups()[i].params()) {
        if (!all && !parameter.grad().defined()) continue;
        ParamState& slot = slots.emplace_back(parameter, settings, /*is_torchs=*/true);
        if constexpr (kIsSgd) slot.steps = updates_;
        const auto found = wrapped().state().find(parameter.unsafeGetTensorImpl());
        if (found != wrapped().state().end()) read(dynamic_cast<TorchState&>(*found->second), slot);
      }
    }
    return slots;
  }

  void set_algorithm(size_t group, const optim::Algorithm& wanted) override {
    Options& options = options_of(group);
    if constexpr (kIsSgd) {
      const auto& rule = std::get<rules::SGD>(wanted);
      options.lr(rule.lr).momentum(rule.momentum).dampening(rule.dampening);
      options.weight_decay(rule.weight_decay).nesterov(rule.nesterov);
    } else if constexpr (kIsRmsProp) {
      const auto& rule = std::get<rules::RMSProp>(wanted);
      options.lr(rule.lr).alpha(rule.alpha).eps(rule.eps).weight_decay(rule.weight_decay);
      options.momentum(rule.momentum).centered(rule.centered);
    } else {
      const auto& rule = std::get<rules::AdamW>(wanted);
      options.lr(rule.lr).betas({rule.betas[0], rule.betas[1]}).eps(rule.eps);
      options.weight_decay(rule.weight_decay).amsgrad(rule.amsgrad);
    }
    const OptionValues taken = optim::options_of(algorithm(group));
    for (const auto& option : optim::options_of(wanted)) {
      TORCH_CHECK_VALUE(option.first == "state_bits" || std::ranges::count(taken, option) > 0,
                        "it has ", option.first, "=", to_text(option.second), ", which LibTorch's ",
                        name(), " cannot do; use Stoker's own optimizer");
    }
  }

  optim::Algorithm algorithm(size_t group) const override {
    const Options& options = options_of(group);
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

  static void read(const TorchState& state, ParamState& slot) {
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

  static void write(const ParamState& slot, TorchState& state) {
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

}  // namespace

OptimizerRef::OptimizerRef(torch::optim::Optimizer& optimizer) : optimizer_(adapt(optimizer)) {}

}  // namespace stoker
