#include "stoker/optim/fused_optimizer.h"

#include <torch/optim/serialize.h>

#include "stoker/core/overloaded.h"
#include "stoker/optim/fused_update.h"
#include "stoker/optim/libtorch_archive.h"

namespace stoker {
namespace {

using optim::Algorithm;
using optim::ParamState;
using torch::serialize::InputArchive;
using torch::serialize::OutputArchive;

struct GroupOptions final : torch::optim::OptimizerOptions {
  explicit GroupOptions(Algorithm algorithm) : algorithm(std::move(algorithm)) {}

  std::unique_ptr<OptimizerOptions> clone() const override {
    return std::make_unique<GroupOptions>(*this);
  }

  double get_lr() const override {
    return std::visit([](const auto& rule) { return rule.lr; }, algorithm);
  }

  void set_lr(double lr) override {
    std::visit([=](auto& rule) { rule.lr = lr; }, algorithm);
  }

  using OptimizerOptions::serialize;
  void serialize(OutputArchive& archive) const override {
    const State options = State::of(optim::options_of(algorithm));
    for (const auto& [name, value] : options.dict()) archive.write(name, optim::to_ivalue(value));
  }

  Algorithm algorithm;
};

/// A group's options as an archive has them, before they are checked.
struct SavedOptions final : torch::optim::OptimizerOptions {
  explicit SavedOptions(int /*as_libtorch_makes_them*/ = 0) {}

  std::unique_ptr<OptimizerOptions> clone() const override {
    return std::make_unique<SavedOptions>(*this);
  }

  using OptimizerOptions::serialize;
  void serialize(InputArchive& archive) override {
    for (const std::string& name : archive.keys()) {
      c10::IValue value;
      archive.read(name, value);
      values.emplace_back(name, optim::from_ivalue(name, value).option());
    }
  }

  OptionValues values;
};

struct StoredState final : torch::optim::OptimizerCloneableParamState<StoredState> {
  void serialize(OutputArchive& archive) const override {
    archive.write("step", c10::IValue(steps));
    for (const auto& [name, tensor] : tensors) archive.write(name, c10::IValue(tensor));
  }

  void serialize(InputArchive& archive) override {
    for (const std::string& name : archive.keys()) {
      c10::IValue value;
      archive.read(name, value);
      name == "step" ? void(steps = value.toInt())
                     : void(tensors.emplace_back(name, value.toTensor()));
    }
  }

  int64_t steps = 0;
  NamedTensors tensors;
};

/// Receives an archive, so that the real optimizer changes only if all of it fits.
struct Scratch final : torch::optim::Optimizer {
  explicit Scratch(const Optimizer& model)
      : Optimizer(std::vector<torch::optim::OptimizerParamGroup>(),
                  std::make_unique<SavedOptions>()) {
    for (const auto& group : model.param_groups()) add_param_group(group.params());
  }

  at::Tensor step(LossClosure /*closure*/) override { return {}; }
};

const StoredState* stored_state(const torch::optim::Optimizer& optimizer,
                                const at::Tensor& parameter) {
  const auto found = optimizer.state().find(parameter.unsafeGetTensorImpl());
  return found == optimizer.state().end() ? nullptr : &dynamic_cast<StoredState&>(*found->second);
}

const Algorithm& settings_of(const torch::optim::OptimizerParamGroup& group) {
  const auto* options = dynamic_cast<const GroupOptions*>(&group.options());
  TORCH_CHECK_TYPE(options, "a group has another optimizer's options; add it with add_group");
  return options->algorithm;
}

}  // namespace

Algorithm& optim::algorithm_of(FusedOptimizer& optimizer, size_t group) {
  TORCH_CHECK_INDEX(group < optimizer.param_groups().size(), "there is no group ", group, " among ",
                    optimizer.param_groups().size());
  return dynamic_cast<GroupOptions&>(optimizer.param_groups()[group].options()).algorithm;
}

std::vector<ParamState> optim::param_states_in(const FusedOptimizer& optimizer, bool all) {
  std::vector<ParamState> params;
  for (const auto& group : optimizer.param_groups()) {
    optim::validate(settings_of(group));
    for (const at::Tensor& parameter : group.params()) {
      if (!all && !parameter.grad().defined()) continue;
      ParamState& param = params.emplace_back(parameter, settings_of(group));
      const StoredState* state = stored_state(optimizer, parameter);
      if (!state) continue;
      param.steps = state->steps;
      const rules::StateNames names = param.state_names();
      for (const auto& [name, tensor] : state->tensors) {
        for (int i = 0; i < rules::kMaxStates; ++i) {
          if (names[i] && name == names[i]) param.state[i] = tensor;
        }
      }
    }
  }
  return params;
}

void optim::store_in(FusedOptimizer& optimizer, std::span<const ParamState> params) {
  for (const ParamState& param : params) {
    auto kept = std::make_unique<StoredState>();
    kept->steps = param.steps;
    const rules::StateNames names = param.state_names();
    for (int i = 0; i < rules::kMaxStates; ++i) {
      if (names[i]) kept->tensors.emplace_back(names[i], param.state[i]);
    }
    optimizer.state()[param.parameter.unsafeGetTensorImpl()] = std::move(kept);
  }
}

FusedOptimizer::FusedOptimizer(std::string_view name, const OptionValues& defaults)
    : Optimizer(std::vector<torch::optim::OptimizerParamGroup>(),
                std::make_unique<GroupOptions>(
                    optim::with_options(optim::algorithm_named(name), defaults))) {}

void FusedOptimizer::add_group(std::vector<at::Tensor> parameters, const OptionValues& settings) {
  const Algorithm algorithm =
      optim::with_options(dynamic_cast<GroupOptions&>(defaults()).algorithm, settings);
  // LibTorch drops the options that come with a group, unless they are of a type of its own.
  add_param_group(std::move(parameters));
  param_groups().back().set_options(std::make_unique<GroupOptions>(algorithm));
}

at::Tensor FusedOptimizer::step(LossClosure closure) {
  at::Tensor loss;
  if (closure) {
    const c10::AutoGradMode with_gradients(true);
    loss = closure();
  }
  std::vector<ParamState> stepped = optim::param_states_in(*this, /*all=*/false);
  optim::fused_update(stepped, 1);
  optim::store_in(*this, stepped);
  return loss;
}

void FusedOptimizer::save(OutputArchive& archive) const {
  torch::optim::serialize<StoredState, GroupOptions>(archive, *this);
}

void FusedOptimizer::load(InputArchive& archive) {
  Scratch saved(*this);
  torch::optim::serialize<StoredState, SavedOptions>(archive, saved);
  std::vector<Algorithm> algorithms;
  for (const auto& group : saved.param_groups()) {
    const auto& values = dynamic_cast<const SavedOptions&>(group.options()).values;
    algorithms.push_back(
        optim::with_options(optim::algorithm_of(*this, algorithms.size()), values));
    for (const at::Tensor& parameter : group.params()) {
      const StoredState* state = stored_state(saved, parameter);
      if (state) ParamState(parameter, algorithms.back()).load_state(state->tensors);
    }
  }
  for (size_t i = 0; i < algorithms.size(); ++i) optim::algorithm_of(*this, i) = algorithms[i];
  state() = std::move(saved.state());
}

template <class Options>
Options& OptimizerOf<Options>::settings(size_t group) {
  return *std::visit(
      Overloaded{[](std::derived_from<Options> auto& rule) -> Options* { return &rule; },
                 [](auto& /*other*/) -> Options* { return nullptr; }},
      optim::algorithm_of(*this, group));
}

template class OptimizerOf<options::AdamW>;
template class OptimizerOf<options::Lion>;
template class OptimizerOf<options::SGD>;
template class OptimizerOf<options::RMSProp>;
template class OptimizerOf<options::Adafactor>;
template class OptimizerOf<options::Muon>;

}  // namespace stoker
