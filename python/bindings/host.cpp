// Python's runtime, behind the engine's interface.

#include <torch/csrc/utils/device_lazy_init.h>

#include "bindings.h"
#include "stoker/hardware/device.h"

namespace stoker::python {
namespace {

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

  /// Python's own hands its context variables, such as Inductor's settings, to a GPU's thread.
  void backward(const at::Tensor& loss, const at::Tensor& gradient, bool retain_graph) override {
    if (loss.is_cpu()) return Host::backward(loss, gradient, retain_graph);
    call_python("torch.autograd", "backward", loss, gradient, retain_graph);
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
    return call_python<int>("stoker._console", "terminal_columns");
  }

  State random_state() override { return call_python<State>("stoker._random", "host_state"); }

  void set_random_state(const State& state) override {
    call_python("stoker._random", "set_host_state", state);
  }

  std::function<void()> keep_random_state() override {
    return call_python<std::function<void()>>("stoker._random", "keep_host_state");
  }

  void reseed(uint64_t seed) override { call_python("stoker._random", "reseed_host", seed); }
};

}  // namespace

void start_devices_through_python() {
  before_starting_devices(
      [](c10::Device device) { torch::utils::maybe_initialize_device(device); });
}

std::shared_ptr<Host> python_host() { return std::make_shared<PythonHost>(); }

}  // namespace stoker::python
