#include "bindings.h"
#include "stoker/dispatch/disguise.h"
#include "stoker/kernels.h"
#include "stoker/ops/deferred.h"

namespace stoker::python {

void bind_ops(py::module_& module) {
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
}

}  // namespace stoker::python
