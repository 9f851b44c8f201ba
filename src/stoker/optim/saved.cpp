#include "stoker/optim/saved.h"

#include <algorithm>
#include <unordered_map>

#include "stoker/core/state_index.h"
#include "stoker/optim/averages.h"

namespace stoker::optim {
namespace {

using Names = std::vector<std::string>;

void check_kind(const State& saved, const std::string& kind) {
  TORCH_CHECK_VALUE(saved["kind"].text() == kind, "it is of the kind ", saved["kind"].describe(),
                    ", but this run's is '", kind, "'; use the same, or load only the weights");
}

State by_names(State state, const Names& names) {
  State::List groups = state["param_groups"].list();
  auto first = names.begin();
  for (State& group : groups) {
    const auto last = first + group["params"].count();
    group.set("params", State::List(std::exchange(first, last), last));
  }
  State::Dict entries;
  const State::List& in_order = state["state"].list();
  for (size_t i = 0; i < in_order.size(); ++i) {
    if (!in_order[i].is_none()) entries.emplace_back(names[i], in_order[i]);
  }
  state.set("param_groups", std::move(groups));
  state.set("state", std::move(entries));
  return state;
}

Names names_in(const State& group, bool keep_order) {
  Names names;
  for (const State& name : group["params"].list()) names.push_back(name.text());
  if (!keep_order) std::ranges::sort(names);
  return names;
}

/// The reverse of `by_names`, for an optimizer whose present state by names is `live`.
State in_order(const State& saved, const State& live, const Names& names) {
  check_kind(saved, live["kind"].text());
  State::List groups = saved["param_groups"].list();
  const State::List& live_groups = live["param_groups"].list();
  TORCH_CHECK_VALUE(groups.size() == live_groups.size(), "it has ", groups.size(),
                    " parameter groups, but this run's has ", live_groups.size(),
                    "; add the same groups before loading");
  const bool keep_order = saved.find("opaque") != nullptr;
  for (size_t i = 0; i < groups.size(); ++i) {
    const Names theirs = names_in(groups[i], keep_order);
    const Names ours = names_in(live_groups[i], keep_order);
    const auto [their, our] = std::ranges::mismatch(theirs, ours);
    TORCH_CHECK_VALUE(theirs == ours, "its group ", i, " has ",
                      their == theirs.end() ? "no more parameters" : "'" + *their + "'",
                      " where this run's has ", our == ours.end() ? "no more" : "'" + *our + "'",
                      "; give the optimizer the same parameters");
    groups[i].set("params", std::ssize(ours));
  }
  const StateIndex by_name(saved["state"]);
  State::List ordered;
  for (const std::string& name : names) {
    const State* entry = by_name.find(name);
    ordered.push_back(entry ? *entry : State());
  }
  State::Dict result;
  result.emplace_back("param_groups", std::move(groups));
  result.emplace_back("state", std::move(ordered));
  std::ranges::copy_if(saved.dict(), std::back_inserter(result), [](const auto& entry) {
    return entry.first != "param_groups" && entry.first != "state";
  });
  return result;
}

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

Names parameter_names(const Optimizer& optimizer, const Model& model) {
  std::unordered_map<const c10::TensorImpl*, std::string> known;
  for (const auto& [name, parameter] : model.parameters())
    known[parameter.unsafeGetTensorImpl()] = name;
  Names names;
  int64_t outside = 0;
  for (const at::Tensor& parameter : optimizer.parameters()) {
    // Taken out, so that a parameter that is listed twice still gets two names.
    auto found = known.extract(parameter.unsafeGetTensorImpl());
    names.push_back(found ? std::move(found.mapped()) : c10::str('#', outside++));
  }
  return names;
}

NamedTensors outside_parameters(const Optimizer& optimizer, const Model& model) {
  const Names names = parameter_names(optimizer, model);
  const std::vector<at::Tensor> parameters = optimizer.parameters();
  NamedTensors outside;
  for (size_t i = 0; i < names.size(); ++i) {
    if (names[i].starts_with('#')) outside.emplace_back(names[i], parameters[i]);
  }
  return outside;
}

Stateful saved(const OptimizerRef& optimizer, const ModelRef& model) {
  return {[=] { return by_names(optimizer->state_dict(), parameter_names(*optimizer, *model)); },
          [=](const State& state) {
            const Names names = parameter_names(*optimizer, *model);
            optimizer->load_state_dict(
                in_order(state, by_names(optimizer->state_dict(), names), names));
          }};
}

Stateful saved(const SchedulerRef& scheduler) {
  return {
      [=] { return State::Dict{{"kind", scheduler->name()}, {"state", scheduler->state_dict()}}; },
      [=](const State& state) {
        check_kind(state, scheduler->name());
        scheduler->load_state_dict(state["state"]);
      }};
}

Stateful saved(EMA& ema) {
  return {[&ema] {
            TORCH_CHECK(!ema.averages().is_swapped_in(),
                        "cannot save or load while the model holds the EMA's averages; leave "
                        "average_parameters() first");
            const EMA::StateDict state = ema.state_dict();
            return State::Dict{{"decay", state.decay},
                               {"updates", state.updates},
                               {"averages", State::of(state.averages)},
                               {"warmup", state.warmup}};
          },
          [&ema](const State& state) {
            const State* warmup = state.find("warmup");
            ema.load_state_dict({state["decay"].number(), state["updates"].count(),
                                 state["averages"].named_tensors(), warmup && warmup->flag()});
          }};
}

Stateful saved(SWA& swa) {
  return {[&swa] {
            // Until it has begun, its averages are only the first weights.
            const SWA::StateDict state = swa.count() > 0 ? swa.state_dict() : SWA::StateDict();
            return State::Dict{{"count", state.count}, {"averages", State::of(state.averages)}};
          },
          [&swa](const State& state) {
            const int64_t count = state["count"].count();
            swa.load_state_dict(
                {count, count > 0 ? state["averages"].named_tensors() : swa.state_dict().averages});
          }};
}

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
