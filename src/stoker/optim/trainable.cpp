
#include <unordered_map>

#include "stoker/optim/saved.h"

namespace stoker::optim {
namespace {

/// The model's parameters, and then those that only the optimizer has.
NamedTensors all_parameters(const Optimizer& optimizer, const Model& model) {
  NamedTensors all = model.parameters();
  std::ranges::move(outside_parameters(optimizer, model), std::back_inserter(all));
  return all;
}

std::unordered_map<std::string, at::Tensor> lookup_of(const NamedTensors& tensors) {
  return {tensors.begin(), tensors.end()};
}

class AddedGroups {
 public:
  AddedGroups(OptimizerRef optimizer, ModelRef model)
      : optimizer_(std::move(optimizer)), model_(std::move(model)), first_(groups()) {}

  State state_dict() const {
    State::List added;
    if (groups() > first_) {
      const std::vector<std::string> names = parameter_names(*optimizer_, *model_);
      auto next = names.begin();
      for (int64_t group = 0; const int64_t size : optimizer_->group_sizes()) {
        if (group++ >= first_) added.emplace_back(State::List(next, next + size));
        next += size;
      }
    }
    return State::Dict{{"first", first_}, {"added", std::move(added)}};
  }

  /// Any other difference is left for the optimizer's own state to refuse.
  void load_state_dict(const State& state) {
    if (state["first"].count() != first_ || groups() < first_) return;
    const State::List& added = state["added"].list();
    for (; loaded_ > 0 && groups() > first_ + std::ssize(added); --loaded_) {
      optimizer_->remove_last_group();
    }
    for (; groups() < first_ + std::ssize(added); ++loaded_) {
      optimizer_->add_group(parameters_named(added[groups() - first_].list()));
    }
  }

 private:
  int64_t groups() const { return std::ssize(optimizer_->group_sizes()); }

  std::vector<at::Tensor> parameters_named(const State::List& names) const {
    const auto known = lookup_of(model_->parameters());
    std::vector<at::Tensor> parameters;
    for (const State& name : names) {
      const auto found = known.find(name.text());
      TORCH_CHECK_VALUE(found != known.end(), "the optimizer had gained a group with '",
                        name.text(), "', which is not the model's; add that group before loading");
      parameters.push_back(found->second);
    }
    return parameters;
  }

  OptimizerRef optimizer_;
  ModelRef model_;
  int64_t first_;
  int64_t loaded_ = 0;  ///< Groups that loading has added, and so may take away again.
};

}  // namespace

Stateful saved_requires_grad(const OptimizerRef& optimizer, const ModelRef& model) {
  return {[=] {
            State::Dict flags;
            for (const auto& [name, parameter] : all_parameters(*optimizer, *model)) {
              flags.emplace_back(name, parameter.requires_grad());
            }
            return flags;
          },
          [=](const State& flags) {
            const auto known = lookup_of(all_parameters(*optimizer, *model));
            for (const auto& [name, flag] : flags.dict()) {
              const auto found = known.find(name);
              if (found != known.end() && found->second.requires_grad() != flag.flag()) {
                found->second.requires_grad_(flag.flag());
              }
            }
          }};
}

Stateful saved_modes(const ModelRef& model) {
  return {[=] {
            const Modes modes = model->modes();
            return State::Dict(modes.begin(), modes.end());
          },
          [=](const State& flags) {
            Modes modes;
            for (const auto& [name, flag] : flags.dict()) modes.emplace_back(name, flag.flag());
            model->set_modes(modes);
          }};
}

Stateful saved_added_groups(const OptimizerRef& optimizer, const ModelRef& model) {
  const auto groups = std::make_shared<AddedGroups>(optimizer, model);
  return {[=] { return groups->state_dict(); },
          [=](const State& state) { groups->load_state_dict(state); }};
}

}  // namespace stoker::optim
