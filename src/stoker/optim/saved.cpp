#include "stoker/optim/saved.h"

#include <algorithm>
#include <unordered_map>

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
State in_order(State saved, const State& live, const Names& names) {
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
  const State::Dict& entries = saved["state"].dict();
  std::unordered_map<std::string, State> by_name(entries.begin(), entries.end());
  State::List ordered;
  for (const std::string& name : names) ordered.push_back(by_name[name]);
  saved.set("param_groups", std::move(groups));
  saved.set("state", std::move(ordered));
  return saved;
}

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

}  // namespace stoker::optim
