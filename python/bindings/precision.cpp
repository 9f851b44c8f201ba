#include "stoker/precision.h"

#include "options.h"

namespace stoker::python {
namespace {

at::ScalarType to_dtype(const py::object& dtype) {
  return dtype_named(std::string(py::str(dtype)));
}

void bind_policy(py::module_& module) {
  py::class_<Policy> bound(module, "Policy", "The types of weights, of arithmetic and of results.");
  bound.attr("__module__") = "stoker";
  const auto from_string =
      guarded([](const std::string& text) { return Policy::from_string(text); });
  bound
      .def(py::init(guarded(
               [](const py::object& params, const py::object& compute, const py::object& output) {
                 Policy policy{to_dtype(params)};
                 policy.compute_dtype = compute.is_none() ? policy.param_dtype : to_dtype(compute);
                 policy.output_dtype = output.is_none() ? policy.compute_dtype : to_dtype(output);
                 return policy;
               })),
           py::arg("param_dtype") = "fp32", py::arg("compute_dtype") = py::none(),
           py::arg("output_dtype") = py::none())
      .def_static("from_string", from_string, "Reads 'p=f32,c=bf16,o=f32', or one type for all.")
      .def_readonly("param_dtype", &Policy::param_dtype)
      .def_readonly("compute_dtype", &Policy::compute_dtype)
      .def_readonly("output_dtype", &Policy::output_dtype)
      .def(
          "__eq__", [](const Policy& a, const Policy& b) { return a == b; }, py::is_operator())
      .def("__hash__", [](const Policy& policy) { return py::hash(py::str(policy.text())); })
      .def("__str__", &Policy::text)
      .def("__repr__",
           [](const Policy& policy) { return "Policy.from_string('" + policy.text() + "')"; })
      .def(py::pickle([](const Policy& policy) { return policy.text(); }, from_string));
}

void bind_loss_scale(py::module_& module) {
  using Scale = DynamicLossScale;
  bind_options<LossScaleConfig>(module, "LossScaleConfig", "How a loss scale starts and changes.");
  py::class_<Scale>(module, "DynamicLossScale")
      .def(py::init<LossScaleConfig>())
      .def("scale", guarded(&Scale::scale))
      .def("unscale", guarded(&Scale::unscale))
      .def("adjust", &Scale::adjust)
      .def("config", [](const Scale& scale) { return scale.config(); })
      .def("state",
           [](const Scale& scale) {
             return std::pair(scale.loss_scale(), scale.state_dict().clean_updates);
           })
      .def("load", guarded([](Scale& scale, double value, int64_t clean_updates) {
             scale.load_state_dict({value, clean_updates});
           }));
}

void bind_handler(py::module_& module) {
  py::class_<PrecisionHandler>(module, "PrecisionHandler")
      .def(py::init<Policy, bool, std::optional<LossScaleConfig>>())
      .def("loss_scale", &PrecisionHandler::loss_scale, py::return_value_policy::reference_internal)
      .def("infer", guarded([](const PrecisionHandler& handler, const Tree& inputs,
                               const PrecisionHandler::Function& run) {
             return handler.inference_wrapper(run)(inputs);
           }))
      .def("train",
           unlocked([](PrecisionHandler& handler, const Tree& inputs, const py::function& run) {
             const auto [loss, finite] = handler.training_step_wrapper([&](const Tree& cast) {
               const py::gil_scoped_acquire gil;
               return to_tree(run(cast));
             })(inputs);
             return std::pair(loss, finite);
           }));
  module.def("cast_floats", guarded(&tree::tree_cast));
  module.def("cast_weights", guarded([](const py::object& model, at::ScalarType type) {
               cast_weights(*adapt_model(model), type);
             }));
}

}  // namespace

void bind_precision(py::module_& module) {
  bind_policy(module);
  bind_loss_scale(module);
  bind_handler(module);
}

}  // namespace stoker::python
