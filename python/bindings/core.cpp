// Python's side of the interfaces in core/.

#include "state.h"
#include "stoker/train/loss.h"

namespace stoker::python {
namespace {

class PythonModel final : public Model {
 public:
  explicit PythonModel(py::handle module) : module_(module) {}

  NamedTensors parameters() const override {
    const py::gil_scoped_acquire gil;
    return helper("parameters").cast<NamedTensors>();
  }

  NamedTensors buffers() const override {
    const py::gil_scoped_acquire gil;
    return helper("persistent_buffers").cast<NamedTensors>();
  }

  NamedTensors buffers_and_caches() const override {
    const py::gil_scoped_acquire gil;
    return helper("all_buffers").cast<NamedTensors>();
  }

  State state_dict() const override {
    const py::gil_scoped_acquire gil;
    return to_state(helper("state_dict"), "the model's state");
  }

  void load_state_dict(const State& state) override {
    const py::gil_scoped_acquire gil;
    helper("load_state_dict", from_state(state));
  }

  bool is_training() const override {
    const py::gil_scoped_acquire gil;
    static const py::handle training = interned("training");
    return module_.get().attr(training).cast<bool>();
  }

  void move_to(at::Device device) override {
    const py::gil_scoped_acquire gil;
    module_.get().attr("to")(device);
  }

  std::function<void()> switch_mode(bool training) override {
    const py::gil_scoped_acquire gil;
    return helper("switch_mode", training).cast<std::function<void()>>();
  }

  std::function<void()> keep_attributes() override {
    const py::gil_scoped_acquire gil;
    return helper("keep_attributes").cast<std::function<void()>>();
  }

  std::vector<BatchNormLayer> batch_norms() const override {
    const py::gil_scoped_acquire gil;
    std::vector<BatchNormLayer> found;
    for (const py::handle layer : helper("batch_norms")) {
      found.push_back({helper_of(layer, "float_tensors").cast<Leaves>(),
                       layer.attr("num_batches_tracked").cast<at::Tensor>(),
                       layer.attr("momentum").cast<std::optional<double>>(),
                       [weak = WeakObject(layer)](std::optional<double> momentum) {
                         const py::gil_scoped_acquire held;
                         weak.get().attr("momentum") = momentum;
                       }});
    }
    return found;
  }

 private:
  static py::object helper_of(py::handle module, const char* name, const auto&... arguments) {
    return py::module_::import("stoker._model").attr(name)(module, arguments...);
  }

  py::object helper(const char* name, const auto&... arguments) const {
    return helper_of(module_.get(), name, arguments...);
  }

  WeakObject module_;
};

class PythonHost final : public Host {
 public:
  void check_interrupt() override {
    const py::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  }

  /// An optimizer's or a scheduler's step is Python code, which Ctrl-C could stop halfway. So for
  /// the while, SIGINT is only noted.
  void without_interrupts(c10::function_ref<void()> work) override {
    const py::gil_scoped_acquire gil;
    const py::object release = py::module_::import("stoker._interrupts").attr("hold")();
    try {
      const py::gil_scoped_release no_gil;
      work();
    } catch (...) {
      release();
      throw;
    }
    release();
  }

  /// An error of Python's in a backward pass is left set, and would trip the next call.
  void attempt(c10::function_ref<void()> work) override {
    try {
      try {
        work();
      } catch (python_error& error) {
        const py::gil_scoped_acquire gil;
        error.restore();
        throw py::error_already_set();
      }
    } catch (const py::error_already_set& error) {
      const py::gil_scoped_acquire gil;
      if (!error.matches(py::module_::import("torch").attr("OutOfMemoryError"))) throw;
      C10_THROW_ERROR(OutOfMemoryError, std::string(py::str(error.value())));
    }
  }

  bool is_interrupt(const std::exception& error) override {
    const auto* pythons = dynamic_cast<const py::error_already_set*>(&error);
    const py::gil_scoped_acquire gil;
    return pythons && !pythons->matches(PyExc_Exception);
  }

  void write(const std::string& text) override {
    const py::gil_scoped_acquire gil;
    py::module_::import("stoker._console").attr("write")(py::bytes(text));
  }

  int terminal_columns() override {
    const py::gil_scoped_acquire gil;
    return py::module_::import("stoker._console").attr("terminal_columns")().cast<int>();
  }

  State random_state() override {
    const py::gil_scoped_acquire gil;
    return to_state(py::module_::import("stoker._random").attr("host_state")());
  }

  void set_random_state(const State& state) override {
    const py::gil_scoped_acquire gil;
    py::module_::import("stoker._random").attr("set_host_state")(from_state(state));
  }

  void reseed(uint64_t seed) override {
    const py::gil_scoped_acquire gil;
    py::module_::import("stoker._random").attr("reseed_host")(seed);
  }
};

Tree dict_tree(const py::dict& entries, int depth) {
  Tree::Dict dict;
  for (const auto& [key, entry] : entries) {
    if (!entry.is_none()) dict.emplace_back(py::str(key), to_tree(entry, depth - 1));
  }
  return dict;
}

}  // namespace

std::shared_ptr<Model> adapt_model(py::handle module) {
  TORCH_CHECK_TYPE(py::isinstance(module, py::module_::import("torch.nn").attr("Module")),
                   "the model must be a torch.nn.Module, but got a ",
                   Py_TYPE(module.ptr())->tp_name);
  return std::make_shared<PythonModel>(module);
}

std::shared_ptr<Host> python_host() { return std::make_shared<PythonHost>(); }

Forward forward_with_leaves(const py::function& forward) {
  return [&forward](const Tree& batch) -> Tree {
    const py::gil_scoped_acquire gil;
    const py::tuple result = forward(batch.tensors());
    const Loss loss = loss_from(to_tree(result[0]), batch);
    return Tree::Dict{{"loss", loss.mean}, {"count", loss.count}, {"leaves", to_tree(result[1])}};
  };
}

Tree to_tree(py::handle value, int depth) {
  if (depth > 0 && PyDict_CheckExact(value.ptr()))
    return dict_tree(py::reinterpret_borrow<py::dict>(value), depth);
  if (py::detail::make_caster<at::Tensor> tensor; tensor.load(value, /*convert=*/false)) {
    return py::detail::cast_op<at::Tensor>(std::move(tensor));
  }
  if (depth > 0 && (py::isinstance<py::tuple>(value) || py::isinstance<py::list>(value))) {
    Tree::List list;
    for (const py::handle entry : value) list.push_back(to_tree(entry, depth - 1));
    return list;
  }
  if (depth > 0 && py::hasattr(value, "items"))
    return dict_tree(py::dict(value.attr("items")()), depth);
  if (py::isinstance(value, py::module_::import("numbers").attr("Real"))) {
    return value.cast<double>();
  }
  return {};
}

}  // namespace stoker::python
