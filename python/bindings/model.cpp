// A torch.nn.Module, behind the engine's interface.

#include "bindings.h"
#include "collector.h"

namespace stoker::python {
namespace {

/// For what a destructor calls, and may call twice. Ctrl-C arrives again once it is done.
void despite_interrupts(c10::function_ref<void()> work) {
  const py::gil_scoped_acquire gil;
  for (bool was_interrupted = false;; was_interrupted = true) {
    try {
      work();
      if (was_interrupted) PyErr_SetInterrupt();
      return;
    } catch (const py::error_already_set& error) {
      if (!error.matches(PyExc_KeyboardInterrupt)) throw;
    }
  }
}

class PythonModel final : public Model {
 public:
  explicit PythonModel(py::handle module) : module_(module) {}

  NamedTensors parameters() const override { return call<NamedTensors>("parameters"); }

  NamedTensors buffers() const override {
    const py::gil_scoped_acquire gil;
    const py::error_scope pending;  // That of a backward pass, whose window is being discarded.
    return call<NamedTensors>("persistent_buffers");
  }

  NamedTensors buffers_and_caches() const override { return call<NamedTensors>("all_buffers"); }

  State state_dict() const override {
    const py::gil_scoped_acquire gil;
    const CollectorPause pause;
    return to_state(call<py::object>("state_dict"), "the model's state");
  }

  void load_state_dict(const State& state) override { call("load_state_dict", state); }

  bool is_training() const override {
    const py::gil_scoped_acquire gil;
    static const py::handle training = interned("training");
    return module_.get().attr(training).cast<bool>();
  }

  void move_to(at::Device device) override { module_.call("to", device); }

  std::function<void()> switch_mode(bool training) override {
    return [restore = call<std::function<void()>>("switch_mode", training)] {
      despite_interrupts(restore);
    };
  }

  Modes modes() const override { return call<Modes>("modes"); }

  void set_modes(const Modes& modes) override { call("set_modes", modes); }

  std::function<void()> keep_attributes() override {
    return call<std::function<void()>>("keep_attributes");
  }

  std::vector<BatchNormLayer> batch_norms() const override {
    const py::gil_scoped_acquire gil;
    std::vector<BatchNormLayer> found;
    for (const py::handle layer : call<py::object>("batch_norms")) {
      found.push_back(
          {call_python<std::vector<at::Tensor>>("stoker._model", "float_tensors", layer),
           layer.attr("num_batches_tracked").cast<at::Tensor>(),
           layer.attr("momentum").cast<std::optional<double>>(),
           [weak = WeakObject(layer)](std::optional<double> momentum) {
             despite_interrupts([&] { weak.get().attr("momentum") = momentum; });
           }});
    }
    return found;
  }

 private:
  template <class Result = void>
  Result call(const char* helper, const auto&... arguments) const {
    const py::gil_scoped_acquire gil;
    const CollectorPause pause;
    return call_python<Result>("stoker._model", helper, module_.get(), arguments...);
  }

  WeakObject module_;
};

}  // namespace

std::shared_ptr<Model> adapt_model(py::handle module) {
  TORCH_CHECK_TYPE(py::isinstance(module, py::module_::import("torch.nn").attr("Module")),
                   "the model must be a torch.nn.Module, but got a ",
                   Py_TYPE(module.ptr())->tp_name);
  return std::make_shared<PythonModel>(module);
}

}  // namespace stoker::python
