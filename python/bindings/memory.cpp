#include "state.h"
#include "stoker/hardware/gpu.h"
#include "stoker/hardware/limits.h"
#include "stoker/hardware/memory_profile.h"
#include "stoker/memory/recompute.h"
#include "stoker/memory/tracker.h"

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
  module.def("detect_memory", guarded([] { return detect_memory(); }),
             "RAM, any container's limit, and the GPU's memory.");
  module.def("empty_cache", unlocked([] { empty_cache(); }),
             "Gives memory that no tensor uses back to the system, on the CPU and on any GPU.");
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

}  // namespace

void bind_memory(py::module_& module) {
  bind_hardware(module);
  py::class_<MemoryTracker>(module, "MemoryTracker")
      .def(py::init(guarded([](std::optional<at::Device> device) {
        return std::make_unique<MemoryTracker>(device);
      })))
      .def("start",
           guarded([](MemoryTracker& tracker, const Leaves& earlier) { tracker.start(earlier); }))
      .def("phase", guarded([](MemoryTracker& tracker, std::string name) {
             tracker.phase(std::move(name));
           }))
      .def("stop", guarded(&stop))
      .def_property_readonly("present_phase", &MemoryTracker::present_phase)
      .def_property_readonly("is_running", &MemoryTracker::is_running);
  module.def("estimate_model_memory", guarded([](const py::object& model) {
               return estimate_model_memory(adapt_model(model));
             }),
             py::arg("model"), "The bytes of a model's parameters, with tied ones once.");
  module.def("wants_blocks", &memory::BlockCall::is_wanted);
  module.def("enter_block", guarded([](const Leaves& inputs) {
               const auto call = std::make_shared<memory::BlockCall>(inputs);
               return std::pair(Held{call}, call->is_recomputed());
             }));
  module.attr("LARGEST_REPLAYED_BUFFER") = memory::kLargestReplayedBuffer;
}

}  // namespace stoker::python
