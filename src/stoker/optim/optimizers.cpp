#include "stoker/optim/optimizers.h"

#include <torch/optim/serialize.h>

#include "stoker/core/overloaded.h"
#include "stoker/optim/fused_update.h"

namespace stoker {
namespace {

using optim::Algorithm;
using optim::ParamState;
using torch::serialize::InputArchive;
using torch::serialize::OutputArchive;

c10::IValue to_ivalue(const OptionValue& value) {
  return std::visit(Overloaded{[](std::monostate) { return c10::IValue(); },
                               [](const auto& plain) { return c10::IValue(plain); },
                               [](const Numbers& numbers) -> c10::IValue {
                                 return c10::ivalue::Tuple::create(
                                     std::vector<c10::IValue>(numbers.begin(), numbers.end()));
                               }},
                    value);
}

OptionValue from_ivalue(const c10::IValue& value) {
  if (value.isNone()) return {};
  if (value.isBool()) return value.toBool();
  if (value.isInt()) return value.toInt();
  if (value.isDouble()) return value.toDouble();
  if (value.isString()) return value.toStringRef();
  Numbers numbers;
  for (const auto& entry : value.toTupleRef().elements())
    numbers.push_back(entry.toOptional<double>());
  return numbers;
}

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
    for (const auto& [name, value] : optim::options_of(algorithm))
      archive.write(name, to_ivalue(value));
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
      values.emplace_back(name, from_ivalue(value));
    }
  }

  OptionValues values;
};

struct ParameterState final : torch::optim::OptimizerCloneableParamState<ParameterState> {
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

const ParameterState* state_of(const torch::optim::Optimizer& optimizer,
                               const at::Tensor& parameter) {
  const auto found = optimizer.state().find(parameter.unsafeGetTensorImpl());
  return found == optimizer.state().end() ? nullptr
                                          : &dynamic_cast<ParameterState&>(*found->second);
}

const Algorithm& algorithm_of(const torch::optim::OptimizerParamGroup& group) {
  const auto* options = dynamic_cast<const GroupOptions*>(&group.options());
  TORCH_CHECK_TYPE(options, "a group has another optimizer's options; add it with add_group");
  return options->algorithm;
}

}  // namespace

FusedOptimizer::FusedOptimizer(const Algorithm& defaults)
    : Optimizer(std::vector<torch::optim::OptimizerParamGroup>(),
                std::make_unique<GroupOptions>(defaults)) {
  optim::validate(defaults);
}

void FusedOptimizer::add_group(std::vector<at::Tensor> parameters, const Algorithm& settings) {
  optim::validate(settings);
  // LibTorch drops the options that come with a group, unless they are of a type of its own.
  add_param_group(std::move(parameters));
  param_groups().back().set_options(std::make_unique<GroupOptions>(settings));
}

Algorithm& FusedOptimizer::algorithm(size_t group) {
  TORCH_CHECK_INDEX(group < param_groups().size(), "there is no group ", group, " among ",
                    param_groups().size());
  return dynamic_cast<GroupOptions&>(param_groups()[group].options()).algorithm;
}

std::vector<ParamState> FusedOptimizer::slots(bool all) const {
  std::vector<ParamState> slots;
  for (const auto& group : param_groups()) {
    optim::validate(algorithm_of(group));
    for (const at::Tensor& parameter : group.params()) {
      if (!all && !parameter.grad().defined()) continue;
      ParamState& slot = slots.emplace_back(parameter, algorithm_of(group));
      const ParameterState* state = state_of(*this, parameter);
      if (!state) continue;
      slot.steps = state->steps;
      const rules::StateNames names = slot.state_names();
      for (const auto& [name, tensor] : state->tensors) {
        for (int i = 0; i < rules::kMaxStates; ++i) {
          if (names[i] && name == names[i]) slot.state[i] = tensor;
        }
      }
    }
  }
  return slots;
}

void FusedOptimizer::store(std::span<const ParamState> slots) {
  for (const ParamState& slot : slots) {
    auto kept = std::make_unique<ParameterState>();
    kept->steps = slot.steps;
    const rules::StateNames names = slot.state_names();
    for (int i = 0; i < rules::kMaxStates; ++i) {
      if (names[i]) kept->tensors.emplace_back(names[i], slot.state[i]);
    }
    state()[slot.parameter.unsafeGetTensorImpl()] = std::move(kept);
  }
}

at::Tensor FusedOptimizer::step(LossClosure closure) {
  at::Tensor loss;
  if (closure) {
    const c10::AutoGradMode with_gradients(true);
    loss = closure();
  }
  std::vector<ParamState> stepped = slots();
  optim::fused_update(stepped, 1);
  store(stepped);
  return loss;
}

void FusedOptimizer::save(OutputArchive& archive) const {
  torch::optim::serialize<ParameterState, GroupOptions>(archive, *this);
}

void FusedOptimizer::load(InputArchive& archive) {
  Scratch saved(*this);
  torch::optim::serialize<ParameterState, SavedOptions>(archive, saved);
  std::vector<Algorithm> algorithms;
  for (const auto& group : saved.param_groups()) {
    const auto& values = dynamic_cast<const SavedOptions&>(group.options()).values;
    algorithms.push_back(optim::with_options(algorithm(algorithms.size()), values));
    for (const at::Tensor& parameter : group.params()) {
      const ParameterState* state = state_of(saved, parameter);
      if (state) ParamState(parameter, algorithms.back()).load_state(state->tensors);
    }
  }
  for (size_t i = 0; i < algorithms.size(); ++i) algorithm(i) = algorithms[i];
  state() = std::move(saved.state());
}

}  // namespace stoker
