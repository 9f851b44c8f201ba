#include <ATen/ops/empty.h>

#include <array>

#include "bindings.h"
#include "stoker/dispatch/disguise.h"
#include "stoker/dispatch/intercept.h"
#include "stoker/dispatch/op_observer.h"
#include "stoker/kernels.h"
#include "stoker/kernels/threads.h"
#include "stoker/ops/deferred.h"

namespace stoker::python {
namespace {

constexpr std::array kConstructors{"new", "new_tensor"};

/// Python keeps every kind of method as one type of pointer, and tells them apart by flags.
template <class Function>
Function as_function(auto* other) {
  return reinterpret_cast<Function>(reinterpret_cast<void (*)()>(other));
}

/// These methods take a tensor's highest dispatch key for its device, and so trip over Stoker's.
/// Only their C function is replaced, since Dynamo knows torch's methods by their identity.
template <size_t Index>
void keep_constructor() {
  static const py::handle method =
      py::module_::import("torch._C").attr("TensorBase").attr(kConstructors[Index]).ptr();
  TORCH_INTERNAL_ASSERT(Py_IS_TYPE(method.ptr(), &PyMethodDescr_Type));
  PyMethodDef*& definition = reinterpret_cast<PyMethodDescrObject*>(method.ptr())->d_method;
  static const PyMethodDef torchs = *definition;
  TORCH_INTERNAL_ASSERT(torchs.ml_flags == (METH_VARARGS | METH_KEYWORDS));

  const PyCFunctionWithKeywords call = [](PyObject* self, PyObject* args,
                                          PyObject* kwargs) -> PyObject* {
    HANDLE_TH_ERRORS
    auto like = py::reinterpret_borrow<py::object>(self);
    if (const auto tensor = like.cast<at::Tensor>(); dispatch::is_intercepted(tensor)) {
      like = py::cast(at::empty({0}, tensor.options()));
    }
    return as_function<PyCFunctionWithKeywords>(torchs.ml_meth)(like.ptr(), args, kwargs);
    END_HANDLE_TH_ERRORS
  };
  static PyMethodDef ours{torchs.ml_name, as_function<PyCFunction>(call), torchs.ml_flags,
                          torchs.ml_doc};
  definition = &ours;
}

}  // namespace

void bind_ops(py::module_& module) {
  keep_constructor<0>();
  keep_constructor<1>();
  module.def("is_deferred", &dispatch::is_deferred);
  module.def("may_be_head", &ops::may_be_head);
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
