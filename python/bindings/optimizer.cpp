// torch.optim's optimizers and schedulers, behind the engine's interfaces.

#include <ATen/ops/scalar_tensor.h>

#include "bindings.h"

namespace stoker::python {
namespace {

using optim::Slot;

/// Settings may be tensors of one element.
double number(py::handle value) { return py::float_(py::reinterpret_borrow<py::object>(value)); }

bool flag(const py::dict& group, const char* name) {
  return group.contains(name) && py::bool_(group[name]);
}

optim::Algorithm adam_of(const py::dict& group) {
  const py::sequence betas = group["betas"];
  return optim::Adam{.lr = number(group["lr"]),
                     .beta1 = number(betas[0]),
                     .beta2 = number(betas[1]),
                     .eps = number(group["eps"]),
                     .weight_decay = number(group["weight_decay"]),
                     .decoupled_weight_decay = flag(group, "decoupled_weight_decay"),
                     .amsgrad = flag(group, "amsgrad"),
                     .maximize = flag(group, "maximize")};
}

optim::Algorithm sgd_of(const py::dict& group) {
  return optim::Sgd{.lr = number(group["lr"]),
                    .momentum = number(group["momentum"]),
                    .dampening = number(group["dampening"]),
                    .weight_decay = number(group["weight_decay"]),
                    .nesterov = flag(group, "nesterov"),
                    .maximize = flag(group, "maximize")};
}

class PythonOptimizer final : public Optimizer {
 public:
  explicit PythonOptimizer(py::handle optimizer)
      : optimizer_(optimizer), name_(py::str(py::type::handle_of(optimizer).attr("__name__"))) {
    const py::module_ torch_optim = py::module_::import("torch.optim");
    // A subclass may have changed the rule, so only the exact types are adopted.
    const auto is = [&](const char* type) {
      return py::type::handle_of(optimizer).is(torch_optim.attr(type));
    };
    if (is("Adam") || is("AdamW")) algorithm_of_ = &adam_of;
    if (is("SGD")) algorithm_of_ = &sgd_of;
  }

  std::string name() const override { return name_; }

  std::vector<at::Tensor> parameters() const override {
    const py::gil_scoped_acquire gil;
    std::vector<at::Tensor> all;
    for (const py::handle group : optimizer_.get().attr("param_groups")) {
      for (const py::handle parameter : group["params"])
        all.push_back(parameter.cast<at::Tensor>());
    }
    return all;
  }

  std::variant<std::vector<Slot>, optim::NotAdopted> slots() const override {
    if (!algorithm_of_) return optim::NotAdopted{"it has no fused form"};
    const py::gil_scoped_acquire gil;
    const py::object optimizer = optimizer_.get();
    const py::object why = py::module_::import("stoker._optimizer").attr("why_own_step")(optimizer);
    if (!why.is_none()) return optim::NotAdopted{why.cast<std::string>()};

    const py::object find_state = optimizer.attr("state").attr("get");
    std::vector<Slot> slots;
    for (const py::handle group : optimizer.attr("param_groups")) {
      const optim::Algorithm algorithm = algorithm_of_(group.cast<py::dict>());
      for (const py::handle parameter : group["params"]) {
        Slot slot{parameter.cast<at::Tensor>(), algorithm};
        if (!slot.parameter.grad().defined()) continue;
        if (const py::object state = find_state(parameter); !state.is_none()) read(state, slot);
        slots.push_back(std::move(slot));
      }
    }
    return slots;
  }

  void store(std::span<const Slot> slots) override {
    const py::gil_scoped_acquire gil;
    const py::object optimizer = optimizer_.get();
    const py::object states = optimizer.attr("state");
    for (const Slot& slot : slots) {
      if (!optim::state_names(slot.algorithm).empty())
        write(slot, states[py::cast(slot.parameter)]);
    }
    optimizer.attr("_opt_called") = true;  // How torch's schedulers know that a step was taken.
  }

  void step() override {
    const py::gil_scoped_acquire gil;
    optimizer_.get().attr("step")();
  }

 private:
  static at::Tensor entry(const py::dict& state, const char* name) {
    PyObject* found = PyDict_GetItemString(state.ptr(), name);
    return found && found != Py_None ? py::cast<at::Tensor>(found) : at::Tensor();
  }

  static void read(const py::dict& state, Slot& slot) {
    size_t index = 0;
    for (const char* name : optim::state_names(slot.algorithm))
      slot.state[index++] = entry(state, name);
    if (!optim::counts_steps(slot.algorithm)) return;
    if (const at::Tensor steps = entry(state, "step"); steps.defined()) {
      slot.steps = steps.item<int64_t>();
    }
  }

  static void write(const Slot& slot, const py::dict& state) {
    if (optim::counts_steps(slot.algorithm)) {
      if (const at::Tensor steps = entry(state, "step"); steps.defined()) {
        steps.fill_(slot.steps);
      } else {
        state["step"] = at::scalar_tensor(slot.steps, at::kFloat);
      }
    }
    size_t index = 0;
    for (const char* name : optim::state_names(slot.algorithm)) state[name] = slot.state[index++];
  }

  WeakObject optimizer_;
  std::string name_;
  optim::Algorithm (*algorithm_of_)(const py::dict&) = nullptr;
};

class PythonScheduler final : public Scheduler {
 public:
  explicit PythonScheduler(py::handle step) : step_(step) {}

  void step() override {
    const py::gil_scoped_acquire gil;
    step_.get()();
  }

 private:
  WeakObject step_;
};

}  // namespace

std::shared_ptr<Optimizer> adapt_optimizer(py::handle optimizer) {
  py::module_::import("stoker._optimizer").attr("check_usable")(optimizer);
  return std::make_shared<PythonOptimizer>(optimizer);
}

std::shared_ptr<Scheduler> adapt_scheduler(py::handle step) {
  return step.is_none() ? nullptr : std::make_shared<PythonScheduler>(step);
}

}  // namespace stoker::python
