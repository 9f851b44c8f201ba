#include "stoker/memory.h"

#include "attributes.h"
#include "stoker/dispatch/saved_tensors.h"
#include "stoker/hardware.h"
#include "stoker/hardware/limits.h"
#include "stoker/memory/forward_hooks.h"
#include "stoker/memory/forward_snapshot.h"

namespace stoker::python {
namespace {

void bind_hardware(py::module_& module) {
  py::class_<DeviceMemory>(module, "DeviceMemory")
      .def_readonly("device", &DeviceMemory::device)
      .def_readonly("total_bytes", &DeviceMemory::total_bytes)
      .def_readonly("free_bytes", &DeviceMemory::free_bytes);
  py::class_<MemoryProfile>(module, "MemoryProfile",
                            "The machine's memory, and what is left of it.")
      .def_readonly("ram_bytes", &MemoryProfile::ram_bytes)
      .def_readonly("available_ram_bytes", &MemoryProfile::available_ram_bytes)
      .def_readonly("container_limit_bytes", &MemoryProfile::container_limit_bytes)
      .def_readonly("cores", &MemoryProfile::cores)
      .def_readonly("device", &MemoryProfile::device)
      .def("print_info", [](const MemoryProfile& profile) { py::print(profile.text()); })
      .def("__repr__", &MemoryProfile::text);
  module.def("detect_memory", guarded(&detect_memory),
             "RAM, any container's limit, and the GPU's memory.");
  module.def("empty_cache", unlocked(&empty_cache),
             "Gives memory that no tensor uses back to the system, on the CPU and on any GPU.");
  module.def("format_bytes", &format_bytes, py::arg("n"), "A byte count for people: '1.50 GiB'.");
  module.def("read_limits", [](const std::filesystem::path& root) {
    const Limits limits = Limits::read(root);
    return std::tuple(limits.ram_bytes, limits.container_bytes, limits.available_bytes,
                      limits.core_quota);
  });
  module.def("get_tflops", guarded(&get_tflops), py::arg("device_num") = 0,
             py::arg("highest_clock") = false,
             "A GPU's peak FP32 TFLOPS at its present or highest clock. None without CUDA.");
  module.def("get_gpu_stats", guarded(&get_gpu_stats), py::arg("device_num") = 0,
             "A GPU's name, CUDA version and memory, as text.");
}

py::tuple stop(MemoryTracker& tracker) {
  const MemoryTracker::Result result = tracker.stop();
  py::list phases;
  for (const auto& [name, peak, delta] : result.phases)
    phases.append(py::make_tuple(name, peak, delta));
  return py::make_tuple(result.peak_bytes, result.delta_bytes, result.capacity_bytes, phases);
}

/// The call lasts as long as this frame, which no error of Python's can keep alive. Ctrl-C may also
/// stop torch's checkpoint between putting its hooks on and taking them off.
py::object call_block(const std::vector<at::Tensor>& inputs, const py::function& run) {
  const dispatch::PythonHooksGuard tidy;
  const memory::BlockCall call(inputs);
  return run(call.is_recomputed());
}

/// What a recomputed block found when it first ran.
class Replay {
 public:
  explicit Replay(const py::iterable& objects) : first_(objects) {
    first_.keep_tensors_in(undo_log_);
    first_.let_go_of_graphs();
  }

  py::object run_first(const py::function& call) {
    const memory::UndoLog::Watch effects(undo_log_);
    return call();
  }

  void run_again(const py::function& call) const {
    const Attributes present = first_.now();
    try {
      first_.restore();
      undo_log_.replay([&] { call(); });
    } catch (...) {
      present.restore();
      throw;
    }
    present.restore();
  }

  bool saves_before_filling() const { return undo_log_.saves_before_filling(); }

 private:
  Attributes first_;
  memory::UndoLog undo_log_;
};

void bind_blocks(py::module_& module) {
  module.def("wants_blocks", &memory::BlockCall::is_wanted);
  module.def("call_block", guarded(&call_block));
  py::class_<Replay>(module, "Replay")
      .def(py::init(
          guarded([](const py::iterable& objects) { return std::make_unique<Replay>(objects); })))
      .def("run_first", guarded(&Replay::run_first))
      .def("run_again", guarded(&Replay::run_again))
      .def_property_readonly("saves_before_filling", &Replay::saves_before_filling);
  py::class_<LentEntries>(module, "LentEntries")
      .def(py::init<const std::vector<std::pair<py::dict, py::dict>>&>())
      .def("__enter__", [](const LentEntries& /*lent*/) {})
      .def("__exit__", [](LentEntries& lent, const py::args& /*error*/) { lent.take_back(); });
}

/// Only within a forward pass that may be undone, as `has_forward_snapshot` tells.
void add_to_forward_snapshot(const py::iterable& objects, std::function<void()> restore_more) {
  memory::ForwardSnapshot* const snapshot = memory::ForwardSnapshot::current();
  TORCH_INTERNAL_ASSERT(snapshot);
  Attributes attributes(objects);
  attributes.keep_tensors_in(snapshot->undo_log());
  // As a Python object, it is called and let go of with the GIL.
  snapshot->on_restore(
      py::cast(std::move(attributes)).attr("restore").cast<std::function<void()>>());
  snapshot->on_restore(std::move(restore_more));
}

void bind_snapshots(py::module_& module) {
  py::class_<Attributes>(module, "Attributes")
      .def(py::init(guarded([](const py::iterable& roots) { return Attributes(roots); })))
      .def("restore", &Attributes::restore);
  module.def("add_to_forward_snapshot", guarded(&add_to_forward_snapshot));
  module.def("has_forward_snapshot", [] { return memory::ForwardSnapshot::current() != nullptr; });
  module.def("is_measuring", [] {
    const memory::ForwardSnapshot* snapshot = memory::ForwardSnapshot::current();
    return snapshot && snapshot->is_measuring();
  });
}

}  // namespace

void bind_memory(py::module_& module) {
  bind_hardware(module);
  bind_blocks(module);
  bind_snapshots(module);
  py::class_<MemoryTracker>(module, "MemoryTracker")
      .def(py::init(guarded([](std::optional<at::Device> device) {
        const py::gil_scoped_release no_gil;
        return std::make_unique<MemoryTracker>(device);
      })))
      .def("start", guarded([](MemoryTracker& tracker, const std::vector<at::Tensor>& earlier) {
             tracker.start(earlier);
           }))
      .def("phase", guarded(&MemoryTracker::phase))
      .def("stop", guarded(&stop))
      .def_property_readonly("present_phase", &MemoryTracker::present_phase)
      .def_property_readonly("is_running", &MemoryTracker::is_running);
  module.def("estimate_model_memory", guarded([](const py::object& model) {
               return estimate_model_memory(adapt_model(model));
             }),
             py::arg("model"), "The bytes of a model's parameters, with tied ones once.");
}

}  // namespace stoker::python
