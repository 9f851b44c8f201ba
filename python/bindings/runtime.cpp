#include "bindings.h"
#include "stoker/core/text.h"
#include "stoker/dispatch/intercept.h"
#include "stoker/dispatch/op_observer.h"
#include "stoker/kernels.h"
#include "stoker/kernels/threads.h"

namespace stoker::python {

void bind_runtime(py::module_& module) {
  module.def("format_bytes", &format_bytes, py::arg("n"), "A byte count for people: '1.50 GiB'.");
  module.def("is_intercepted", &dispatch::is_intercepted);

  module.def(
      "rehearse",
      [](int threads, const py::function& function) {
        kernels::ThreadSimulator simulator(threads);
        // Each job names itself in a span.
        const auto begin = [&](const dispatch::ObservedOp& span) {
          constexpr std::string_view kPrefix = "stoker::kernels::";
          const std::string_view name = span.name();
          if (name.starts_with(kPrefix)) simulator.set_kernel(name.substr(kPrefix.size()));
        };
        const auto end = [&](const dispatch::ObservedOp& /*span*/) { simulator.set_kernel(""); };
        const dispatch::OpObserver jobs(dispatch::OpObserver::Purpose::rehearse, begin, end);
        function();
        std::vector<std::pair<std::string, std::vector<double>>> loops;
        for (const auto& loop : simulator.loops()) loops.emplace_back(loop.kernel, loop.seconds);
        return loops;
      },
      py::arg("threads"), py::arg("function"),
      "The kernel of each parallel loop, and its tasks' seconds, as if on that many threads.");

  module.def("cpu_variants", &cpu_variants,
             "The instruction sets that this CPU can run the kernels with, fastest first.");
  module.def("pin_cpu_variant", guarded(&pin_cpu_variant), py::arg("name"),
             "Makes every kernel use one instruction set; None chooses freely again.");
}

}  // namespace stoker::python
