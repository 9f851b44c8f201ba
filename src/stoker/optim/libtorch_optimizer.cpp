// LibTorch's optimizers, behind the engine's interface.

#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/lbfgs.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <algorithm>
#include <typeinfo>

#include "stoker/optim/fused_optimizer.h"
#include "stoker/optim/libtorch_archive.h"
#include "stoker/optim/optimizer.h"

namespace stoker {
namespace {

using optim::ParamState;
using ParamStates = std::variant<std::vector<ParamState>, optim::NotAdopted>;

/// With the names that torch uses. None if the parameter has never been stepped.
State state_dict_of(const ParamState& param) {
  State::Dict entries;
  if (param.counts_steps() && param.steps > 0) entries.emplace_back("step", param.steps);
  const rules::StateNames names = param.state_names();
  for (size_t i = 0; i < names.size(); ++i) {
    if (names[i] && param.state[i].defined()) entries.emplace_back(names[i], param.state[i]);
  }
  return entries.empty() ? State() : State(std::move(entries));
}

void load_param_state(ParamState& param, const State& state) {
  NamedTensors tensors;
  for (const auto& [name, entry] : state.dict()) {
    if (name == "step") {
      param.steps = entry.count();
    } else if (!entry.is_none()) {
      tensors.emplace_back(name, entry.tensor());
    }
  }
  param.load_state(tensors);
  if (!tensors.empty()) param.prepare_state();
}

/// `algorithm` with those of the group's entries that are its options.
optim::Algorithm with_saved_options(const optim::Algorithm& algorithm, const State& group) {
  OptionValues values = optim::options_of(algorithm);
  for (auto& [name, value] : values) {
    if (const State* saved = group.find(name)) value = saved->option();
  }
  return optim::with_options(algorithm, values);
}

/// Any optimizer: it runs its own step.
class AnyOptimizer : public Optimizer {
 public:
  explicit AnyOptimizer(torch::optim::Optimizer& optimizer) : optimizer_(&optimizer) {}

  std::string name() const override { return optim::class_name(*optimizer_); }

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

  void step() override { optimizer_->step({}); }

  std::vector<double> learning_rates() const override {
    std::vector<double> lrs;
    for (const auto& group : optimizer_->param_groups()) lrs.push_back(group.options().get_lr());
    return lrs;
  }

  void set_learning_rates(const std::vector<double>& lrs) override {
    auto lr = lrs.begin();
    for (auto& group : optimizer_->param_groups()) group.options().set_lr(*lr++);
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
    std::vector<double> lrs;
    for (const State& group : state["param_groups"].list()) lrs.push_back(group["lr"].number());
    set_learning_rates(lrs);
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
  ParamStates param_states() const final { return param_states_of(/*all=*/false); }

  State state_dict() const final {
    State::List groups;
    for (const auto& group : wrapped().param_groups()) {
      State options = State::of(optim::options_of(algorithm(groups.size())));
      options.set("params", std::ssize(group.params()));
      groups.push_back(std::move(options));
    }
    State::List states;
    for (const ParamState& param : param_states_of(/*all=*/true))
      states.push_back(state_dict_of(param));
    return State::Dict{{"kind", std::string(optim::name_of(algorithm(0)))},
                       {"param_groups", std::move(groups)},
                       {"state", std::move(states)}};
  }

  void load_state_dict(const State& state) override {
    const State::List& groups = state["param_groups"].list();
    for (size_t i = 0; i < groups.size(); ++i) {
      set_algorithm(i, with_saved_options(algorithm(i), groups[i]));
    }
    wrapped().state().clear();
    std::vector<ParamState> stepped;
    auto saved = state["state"].list().begin();
    for (ParamState& param : param_states_of(/*all=*/true)) {
      if (const State& own = *saved++; !own.is_none()) {
        load_param_state(stepped.emplace_back(std::move(param)), own);
      }
    }
    store(stepped);
  }

 private:
  virtual optim::Algorithm algorithm(size_t group) const = 0;
  virtual void set_algorithm(size_t group, const optim::Algorithm& algorithm) = 0;
  virtual std::vector<ParamState> param_states_of(bool all) const = 0;
};

class OwnOptimizer final : public RuledOptimizer {
 public:
  explicit OwnOptimizer(FusedOptimizer& optimizer) : RuledOptimizer(optimizer), own_(&optimizer) {}

  bool is_stokers() const override { return true; }
  void store(std::span<const ParamState> params) override { optim::store_in(*own_, params); }

 private:
  optim::Algorithm algorithm(size_t group) const override {
    return optim::algorithm_of(*own_, group);
  }
  std::vector<ParamState> param_states_of(bool all) const override {
    return optim::param_states_in(*own_, all);
  }

  void set_algorithm(size_t group, const optim::Algorithm& algorithm) override {
    optim::algorithm_of(*own_, group) = algorithm;
  }

  FusedOptimizer* own_;
};

constexpr auto kToTorch = [](auto& torchs, const auto& ours) { torchs = ours; };
constexpr auto kFromTorch = [](const auto& torchs, auto& ours) { ours = torchs; };

template <class Rule, class Options, class TorchState>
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

  void store(std::span<const ParamState> params) override {
    if (!params.empty()) updates_ = params.front().steps;
    for (const ParamState& param : params) {
      if (!param.state[0].defined()) continue;
      auto& state = wrapped().state()[param.parameter.unsafeGetTensorImpl()];
      if (!state) state = std::make_unique<TorchState>();
      pair_state(dynamic_cast<TorchState&>(*state), param, kToTorch);
    }
  }

 private:
  static constexpr bool kIsSgd = std::is_same_v<Rule, rules::SGD>;
  static constexpr bool kIsAdam = std::is_same_v<Rule, rules::AdamW>;

  Options& options_of(size_t group) const {
    return dynamic_cast<Options&>(wrapped().param_groups()[group].options());
  }

  std::vector<ParamState> param_states_of(bool all) const override {
    std::vector<ParamState> params;
    for (size_t i = 0; i < wrapped().param_groups().size(); ++i) {
      const optim::Algorithm settings = algorithm(i);
      for (const at::Tensor& parameter : wrapped().param_groups()[i].params()) {
        if (!all && !parameter.grad().defined()) continue;
        ParamState& param = params.emplace_back(parameter, settings, /*is_torchs=*/true);
        if constexpr (kIsSgd) param.steps = updates_;
        const auto found = wrapped().state().find(parameter.unsafeGetTensorImpl());
        if (found != wrapped().state().end())
          pair_state(dynamic_cast<TorchState&>(*found->second), param, kFromTorch);
      }
    }
    return params;
  }

  void set_algorithm(size_t group, const optim::Algorithm& wanted) override {
    pair_options(options_of(group), std::get<Rule>(wanted), kToTorch);
    const OptionValues taken = optim::options_of(algorithm(group));
    for (const auto& option : optim::options_of(wanted)) {
      TORCH_CHECK_VALUE(option.first == "state_bits" || std::ranges::count(taken, option) > 0,
                        "it has ", option.first, "=", to_text(option.second), ", which LibTorch's ",
                        name(), " cannot do; use Stoker's own optimizer");
    }
  }

  optim::Algorithm algorithm(size_t group) const override {
    Rule rule;
    if constexpr (kIsAdam)
      rule.decoupled_weight_decay = std::is_same_v<Options, torch::optim::AdamWOptions>;
    pair_options(options_of(group), rule, kFromTorch);
    return rule;
  }

  /// Calls `copy` on each of LibTorch's options and the rule's option of the same meaning.
  static void pair_options(Options& torchs, auto& ours, const auto& copy) {
    copy(torchs.lr(), ours.lr);
    copy(torchs.weight_decay(), ours.weight_decay);
    if constexpr (!kIsSgd) copy(torchs.eps(), ours.eps);
    if constexpr (!kIsAdam) copy(torchs.momentum(), ours.momentum);
    if constexpr (kIsSgd) {
      copy(torchs.dampening(), ours.dampening);
      copy(torchs.nesterov(), ours.nesterov);
    } else if constexpr (kIsAdam) {
      copy(std::get<0>(torchs.betas()), ours.betas[0]);
      copy(std::get<1>(torchs.betas()), ours.betas[1]);
      copy(torchs.amsgrad(), ours.amsgrad);
    } else {
      copy(torchs.alpha(), ours.alpha);
      copy(torchs.centered(), ours.centered);
    }
  }

  /// The same for a parameter's state.
  static void pair_state(TorchState& torchs, auto& ours, const auto& copy) {
    if constexpr (!kIsSgd) copy(torchs.step(), ours.steps);
    if constexpr (kIsAdam) {
      copy(torchs.exp_avg(), ours.state[0]);
      copy(torchs.exp_avg_sq(), ours.state[1]);
      copy(torchs.max_exp_avg_sq(), ours.state[2]);
    } else if constexpr (kIsSgd) {
      copy(torchs.momentum_buffer(), ours.state[0]);
    } else {
      copy(torchs.square_avg(), ours.state[0]);
      copy(torchs.momentum_buffer(), ours.state[1]);
      copy(torchs.grad_avg(), ours.state[2]);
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
  using AdoptedAdamW = AdoptedOptimizer<rules::AdamW, AdamWOptions, AdamWParamState>;
  using AdoptedAdam = AdoptedOptimizer<rules::AdamW, AdamOptions, AdamParamState>;
  using AdoptedSGD = AdoptedOptimizer<rules::SGD, SGDOptions, SGDParamState>;
  using AdoptedRMSprop = AdoptedOptimizer<rules::RMSProp, RMSpropOptions, RMSpropParamState>;
  const std::type_info& type = typeid(optimizer);
  if (type == typeid(AdamW)) return std::make_shared<AdoptedAdamW>(optimizer);
  if (type == typeid(Adam)) return std::make_shared<AdoptedAdam>(optimizer);
  if (type == typeid(torch::optim::SGD)) return std::make_shared<AdoptedSGD>(optimizer);
  if (type == typeid(RMSprop)) return std::make_shared<AdoptedRMSprop>(optimizer);
  if (auto* own = dynamic_cast<FusedOptimizer*>(&optimizer))
    return std::make_shared<OwnOptimizer>(*own);
  return std::make_shared<AnyOptimizer>(optimizer);
}

}  // namespace

OptimizerRef::OptimizerRef(torch::optim::Optimizer& optimizer) : optimizer_(adapt(optimizer)) {}

}  // namespace stoker
