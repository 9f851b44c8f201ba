// Python's optimizers, behind the engine's interface.

#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/scalar_tensor.h>
#include <torch/csrc/autograd/python_variable.h>

#include <map>
#include <unordered_map>

#include "collector.h"
#include "options.h"
#include "stoker/optim/fused_update.h"
#include "stoker/optim/stand_ins.h"

namespace stoker::python {
namespace {

using optim::Algorithm;
using optim::ParamState;

constexpr const char* kHelpers = "stoker._optimizer";

/// torch's fused and capturable optimizers keep each "step" on the GPU. This remembers the values,
/// so that reading them does not wait, and writes them all with one launch.
class StepCounts {
 public:
  int64_t read(const at::Tensor& step) {
    Known& known = known_[step.unsafeGetTensorImpl()];
    if (!known.step.defined() || known.version != step._version())
      known = {step, step._version(), step.item<int64_t>()};
    return known.value;
  }

  /// Takes effect at `flush`.
  void write(const at::Tensor& step, int64_t value) {
    by_change_[value - read(step)].push_back(step);
  }

  /// Forgets any that were not written.
  void flush() {
    auto before = std::exchange(known_, {});
    for (const auto& [change, steps] : std::exchange(by_change_, {})) {
      at::_foreach_add_(steps, change);
      for (const at::Tensor& step : steps) {
        const c10::TensorImpl* key = step.unsafeGetTensorImpl();
        known_[key] = {step, step._version(), before[key].value + change};
      }
    }
  }

 private:
  struct Known {
    at::Tensor step;
    int64_t version = 0;
    int64_t value = 0;
  };

  std::unordered_map<const c10::TensorImpl*, Known> known_;
  std::map<int64_t, std::vector<at::Tensor>> by_change_;
};

/// Reads the options that the group has, unchecked. It may have other keys too. torch's optimizers
/// take any value for a flag.
Algorithm read_group(Algorithm algorithm, const py::dict& group, bool is_torchs = false) {
  std::visit(
      [&](auto& rule) {
        for (const auto& option : rule.options()) {
          const py::str key(option.name.data(), option.name.size());
          if (!group.contains(key)) continue;
          const py::object value = group[key];
          const bool is_flag = is_torchs && std::holds_alternative<bool>(option.get(rule));
          option.set(rule,
                     is_flag ? OptionValue(bool(py::bool_(value))) : to_option(option.name, value));
        }
      },
      algorithm);
  return algorithm;
}

at::Tensor entry(const py::dict& state, const char* name) {
  PyObject* found = PyDict_GetItemString(state.ptr(), name);
  return found && found != Py_None ? py::cast<at::Tensor>(found) : at::Tensor();
}

/// Undefined if it is absent or a plain number.
at::Tensor step_tensor(const py::dict& state) {
  PyObject* found = PyDict_GetItemString(state.ptr(), "step");
  return found && THPVariable_Check(found) ? THPVariable_Unpack(found) : at::Tensor();
}

/// As torch's optimizers keep a step count. Going through Python or an op for each of those would
/// take longer than to update a small tensor.
bool is_plain_count(const at::Tensor& step) { return is_plain_float(step) && step.dim() == 0; }

int64_t steps_in(const py::dict& state) {
  int64_t steps = 0;
  if (const at::Tensor step = step_tensor(state); is_plain_count(step)) {
    assign("step", double{*floats(step)}, steps);
  } else if (state.contains("step")) {
    assign("step", to_option("step", state["step"]), steps);
  }
  return steps;
}

void write_count(const at::Tensor& step, int64_t value, StepCounts& on_gpu) {
  if (is_plain_count(step)) {
    *mutable_floats(step) = static_cast<float>(value);
  } else {
    step.is_cpu() ? void(step.fill_(value)) : on_gpu.write(step, value);
  }
}

void read_state(const py::dict& state, ParamState& param, StepCounts& on_gpu) {
  const rules::StateNames names = param.state_names();
  for (size_t i = 0; i < names.size(); ++i) {
    if (names[i]) param.state[i] = entry(state, names[i]);
  }
  if (!param.counts_steps()) return;
  const at::Tensor step = step_tensor(state);
  param.steps = step.defined() && !step.is_cpu() ? on_gpu.read(step) : steps_in(state);
}

void write_state(const ParamState& param, const py::dict& state, bool is_step_with_weight,
                 StepCounts& on_gpu) {
  if (const at::Tensor step = step_tensor(state); param.counts_steps() && step.defined()) {
    write_count(step, param.steps, on_gpu);
  } else if (param.counts_steps()) {
    state["step"] = at::scalar_tensor(
        param.steps,
        at::device(is_step_with_weight ? param.parameter.device() : at::kCPU).dtype(at::kFloat));
  }
  const rules::StateNames names = param.state_names();
  for (size_t i = 0; i < names.size(); ++i) {
    if (names[i]) state[names[i]] = param.state[i];
  }
}

/// The state of each parameter that has a gradient. torch's optimizers have their own limits.
std::vector<ParamState> read_param_states(py::handle optimizer, const Algorithm& defaults,
                                          bool is_torchs, StepCounts& on_gpu) {
  const py::object find_state = optimizer.attr("state").attr("get");
  const py::object groups = optimizer.attr("param_groups");
  size_t count = 0;
  for (const py::handle group : groups) count += py::len(group["params"]);
  std::vector<ParamState> params;
  params.reserve(count);
  for (const py::handle group : groups) {
    const Algorithm algorithm = read_group(defaults, group.cast<py::dict>(), is_torchs);
    if (!is_torchs) optim::validate(algorithm);
    for (const py::handle parameter : group["params"]) {
      auto tensor = parameter.cast<at::Tensor>();
      if (!tensor.grad().defined()) continue;
      ParamState& param = params.emplace_back(std::move(tensor), algorithm, is_torchs);
      if (const py::object state = find_state(parameter); !state.is_none())
        read_state(state, param, on_gpu);
    }
  }
  return params;
}

void write_param_states(py::handle optimizer, std::span<const ParamState> params,
                        StepCounts& on_gpu) {
  const py::object states = optimizer.attr("state");
  const bool is_step_with_weight = !params.empty() && !params.front().parameter.is_cpu() &&
                                   call_python<bool>(kHelpers, "keeps_steps_on_device", optimizer);
  for (const ParamState& param : params) {
    if (param.counts_steps() || param.state[0].defined())
      write_state(param, states[py::cast(param.parameter)], is_step_with_weight, on_gpu);
  }
  on_gpu.flush();
}

class PythonOptimizer final : public Optimizer {
 public:
  explicit PythonOptimizer(py::handle optimizer)
      : optimizer_(optimizer),
        name_(py::str(py::type::handle_of(optimizer).attr("__name__"))),
        is_stokers_(py::hasattr(optimizer, "_stoker_rule")),
        holds_gradients_(call_python<bool>(kHelpers, "holds_gradients", optimizer)),
        has_modes_(call_python<bool>(kHelpers, "has_modes", optimizer)) {
    for (const py::handle base : py::type::handle_of(optimizer).attr("__mro__")) {
      normalises_step_ |=
          optim::names_normalising_rule(std::string(py::str(base.attr("__name__"))));
    }
    const auto rule = call<std::optional<std::string>>("rule_of");
    if (rule) defaults_ = &optim::algorithm_named(*rule);
  }

  std::string name() const override { return name_; }
  bool is_stokers() const override { return is_stokers_; }
  bool normalises_step() const override { return normalises_step_; }
  bool holds_gradients() const override { return holds_gradients_; }
  bool has_modes() const override { return has_modes_; }

  std::vector<at::Tensor> parameters() const override {
    const py::gil_scoped_acquire gil;
    std::vector<at::Tensor> all;
    for (const py::handle group : optimizer_.get().attr("param_groups")) {
      for (const py::handle parameter : group["params"])
        all.push_back(parameter.cast<at::Tensor>());
    }
    return all;
  }

  std::vector<int64_t> group_sizes() const override {
    const py::gil_scoped_acquire gil;
    std::vector<int64_t> sizes;
    for (const py::handle group : optimizer_.get().attr("param_groups")) {
      sizes.push_back(static_cast<int64_t>(py::len(group["params"])));
    }
    return sizes;
  }

  void add_group(const std::vector<at::Tensor>& parameters) override {
    call("add_group", parameters);
  }
  void remove_last_group() override { call("remove_last_group"); }

  std::variant<std::vector<ParamState>, optim::NotAdopted> param_states() const override {
    if (!defaults_) return optim::NotAdopted{"it has no fused form"};
    const py::gil_scoped_acquire gil;
    const auto why = call<std::optional<std::string>>("why_own_step");
    if (why) return optim::NotAdopted{*why};
    try {
      return read_param_states(optimizer_.get(), *defaults_, !is_stokers_, steps_on_gpu_);
    } catch (const c10::TypeError& error) {
      if (is_stokers_) throw;
      return optim::NotAdopted{c10::str("for the fused one, ", error.what_without_backtrace())};
    }
  }

  void store(std::span<const ParamState> params) override {
    const py::gil_scoped_acquire gil;
    write_param_states(optimizer_.get(), params, steps_on_gpu_);
    optimizer_.get().attr("_opt_called") = true;  // How torch's schedulers know of a step.
  }

  std::vector<double> learning_rates() const override {
    return call<std::vector<double>>("learning_rates_of");
  }

  void set_learning_rates(const std::vector<double>& lrs) override {
    call("set_learning_rates", lrs);
  }

  State state_dict() const override {
    const py::gil_scoped_acquire gil;
    const CollectorPause pause;
    return to_state(call<py::object>("state_dict"), "the optimizer's state");
  }

  void load_state_dict(const State& state) override {
    const py::gil_scoped_acquire gil;
    const CollectorPause pause;
    call("load_state_dict", state);
  }

  void step() override { call("step"); }
  void switch_mode(bool training) override { call("switch_mode", training); }

  void zero_grad() override {
    const py::gil_scoped_acquire gil;
    const py::error_scope pending;  // That of a backward pass, whose window is being discarded.
    optimizer_.get().attr("zero_grad")();
  }

 private:
  template <class Result = void>
  Result call(const char* helper, const auto&... arguments) const {
    const py::gil_scoped_acquire gil;
    return call_python<Result>(kHelpers, helper, optimizer_.get(), arguments...);
  }

  WeakObject optimizer_;
  std::string name_;
  bool is_stokers_;
  bool holds_gradients_;
  bool has_modes_;
  bool normalises_step_ = false;
  const Algorithm* defaults_ = nullptr;
  mutable StepCounts steps_on_gpu_;
};

void step_alone(const py::object& optimizer, std::string_view rule) {
  StepCounts on_gpu;
  std::vector<ParamState> params =
      read_param_states(optimizer, optim::algorithm_named(rule), /*is_torchs=*/false, on_gpu);
  {
    const py::gil_scoped_release no_gil;
    optim::fused_update(params, 1);
  }
  write_param_states(optimizer, params, on_gpu);
}

/// Why a group with these options is beyond the rule. One that the rule lacks must be off.
const char* beyond_rule(const Algorithm& rule, const py::dict& options) {
  const OptionValues known = optim::options_of(rule);
  for (const auto& [key, value] : options) {
    const std::string name = py::str(key);
    const bool is_hint = name == "foreach" || name == "fused" || name.starts_with("has_");
    if (is_hint || value.is_none() || value.is(py::bool_(false)) ||
        std::ranges::find(known, name, &OptionValues::value_type::first) != known.end()) {
      continue;
    }
    return name == "found_inf" || name == "grad_scale" ? "a GradScaler that drives it itself"
                                                       : "an option that Stoker's step lacks";
  }
  return nullptr;
}

/// Stands in for the function with which one of torch's optimizers steps a group. `states` has a
/// list for each of the rule's, with an entry for each parameter or with none. A None there is
/// replaced by any state that is made. Returns false, with nothing changed, to leave it to torch.
bool step_group(std::string_view rule, const std::vector<at::Tensor>& parameters,
                const std::vector<at::Tensor>& gradients, const std::vector<py::list>& states,
                const std::vector<at::Tensor>& steps, const py::dict& options) {
  const auto decline = [](const char* reason) {
    optim::count_own_step(reason);
    return false;
  };
  const auto is_gradient_of = [](const at::Tensor& gradient, const at::Tensor& parameter) {
    return parameter.is_leaf() && gradient.is_same(parameter.grad());
  };
  if (!std::ranges::equal(gradients, parameters, is_gradient_of))
    return decline("gradients that are not the parameters' own");
  const bool is_on_gpu = !parameters.empty() && !parameters.front().is_cpu();
  if (is_on_gpu && options.contains("fused") && py::bool_(options["fused"]))
    return decline("fused=True on a GPU, which takes one pass already");
  if (!std::ranges::all_of(steps, is_plain_float))
    return decline("step counts that are not fp32 tensors on the CPU");
  Algorithm algorithm = optim::algorithm_named(rule);
  if (const char* reason = beyond_rule(algorithm, options)) return decline(reason);
  try {
    algorithm = read_group(algorithm, options, /*is_torchs=*/true);
  } catch (const c10::TypeError&) {
    return decline("an option of a type that Stoker's step does not take");
  }

  std::vector<ParamState> params;
  for (size_t i = 0; i < parameters.size(); ++i) {
    ParamState& param = params.emplace_back(parameters[i], algorithm, /*is_torchs=*/true);
    if (!steps.empty()) param.steps = static_cast<int64_t>(*floats(steps.at(i)));
    for (size_t kind = 0; kind < states.size(); ++kind) {
      if (!states[kind].empty() && !states[kind][i].is_none())
        param.state.at(kind) = states[kind][i].cast<at::Tensor>();
    }
  }
  {
    const py::gil_scoped_release no_gil;
    if (!optim::try_to_step(params)) return false;
  }
  for (const at::Tensor& step : steps) ++*mutable_floats(step);
  for (size_t kind = 0; kind < states.size(); ++kind) {
    for (size_t i = 0; i < states[kind].size(); ++i) {
      if (states[kind][i].is_none()) states[kind][i] = params[i].state[kind];
    }
  }
  return true;
}

void check_saved_state(std::string_view rule, const py::dict& group, const at::Tensor& parameter,
                       const py::dict& state) {
  ParamState param(parameter, read_group(optim::algorithm_named(rule), group));
  param.steps = steps_in(state);
  NamedTensors tensors;
  for (const auto& [key, value] : state) {
    const std::string name = py::str(key);
    if (name == "step" || value.is_none()) continue;
    const Tree leaf = to_tree(value, 0);
    TORCH_CHECK_TYPE(leaf.as<at::Tensor>(), "the saved state's '", name,
                     "' must be a tensor, but is ", Py_TYPE(value.ptr())->tp_name);
    tensors.emplace_back(name, leaf);
  }
  param.load_state(tensors);
}

}  // namespace

std::shared_ptr<Optimizer> adapt_optimizer(py::handle optimizer) {
  call_python(kHelpers, "check_usable", optimizer);
  return std::make_shared<PythonOptimizer>(optimizer);
}

void bind_optimizer(py::module_& module) {
  module.def("rule_options", guarded([](std::string_view rule, const py::dict& given) {
               return from_options(optim::options_of(
                   optim::with_options(optim::algorithm_named(rule), to_options(given))));
             }));
  module.def("check_group", guarded([](std::string_view rule, const py::dict& group) {
               optim::validate(read_group(optim::algorithm_named(rule), group));
             }));
  module.def("check_saved_state", guarded(&check_saved_state));
  module.def("step_alone", guarded(&step_alone));
  module.def("step_group", guarded(&step_group));
}

}  // namespace stoker::python
