#include "bindings.h"
#include "stoker/optim/ema.h"

namespace stoker::python {

void bind_optim(py::module_& module) {
  py::class_<EMA>(module, "EMA")
      .def(py::init(guarded([](const py::object& model, double decay) {
        return std::make_unique<EMA>(adapt_model(model), decay);
      })))
      .def("update", unlocked([](EMA& ema) { ema.update(); }))
      .def("swap", guarded([](EMA& ema) { return Held::of<EMA::Swap>(ema); }),
           py::keep_alive<0, 1>())
      .def("averages", [](const EMA& ema) { return ema.state_dict().averages; })
      .def("load", guarded([](EMA& ema, double decay, int64_t updates, NamedTensors averages) {
             ema.load_state_dict({decay, updates, std::move(averages)});
           }))
      .def_property("decay", &EMA::decay,
                    py::cpp_function(guarded([](EMA& ema, double decay) { ema.set_decay(decay); })))
      .def_property_readonly("updates", &EMA::updates);
}

}  // namespace stoker::python
