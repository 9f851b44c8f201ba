#include "bindings.h"
#include "stoker/dispatch/disguise.h"
#include "stoker/dispatch/intercept.h"
#include "stoker/dispatch/op_observer.h"
#include "stoker/kernels.h"
#include "stoker/kernels/threads.h"
#include "stoker/ops/deferred.h"

namespace stoker::python {

void bind_ops(py::module_& module) {
  module.def("is_intercepted", &dispatch::is_intercepted);
  module.def("is_deferred", &dispatch::is_deferred);
  module.def("undisguised", guarded(&dispatch::undisguised));
  module.def("disguised_again", guarded(&dispatch::disguised_again));
  module.def(
      "linear_cross_entropy",
      unlocked([](const at::Tensor& input, const at::Tensor& weight, const at::Tensor& target,
                  const std::optional<at::Tensor>& bias, int64_t ignore_index,
                  const std::string& reduction, double label_smoothing) {
        return linear_cross_entropy(input, weight, target, bias.value_or(at::Tensor()),
                                    {ignore_index, reduction, label_smoothing});
      }),
      py::arg("input"), py::arg("weight"), py::arg("target"), py::arg("bias") = py::none(),
      py::kw_only(), py::arg("ignore_index") = -100, py::arg("reduction") = "mean",
      py::arg("label_smoothing") = 0.0,
      "cross_entropy(linear(input, weight, bias), target), never holding all the logits.");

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
