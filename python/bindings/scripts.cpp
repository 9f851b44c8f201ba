// What serves a script that keeps its own loop: `enable` and `attach`.

#include "bindings.h"
#include "stoker/enable.h"
#include "stoker/engine/loop_budget.h"
#include "stoker/optim/stand_ins.h"

namespace stoker::python {
namespace {

using engine::LoopBudget;

std::unique_ptr<LoopBudget> make_loop_budget(const AcceleratorConfig& config) {
  return with_os_errors([&] { return std::make_unique<LoopBudget>(config); });
}

void train_within(LoopBudget& budget, const py::object& model, const py::object& optimizer,
                  int64_t other_bytes, bool accumulates, bool is_resumed) {
  const memory::TrainState state{adapt_model(model), adapt_optimizer(optimizer),
                                 /*ema=*/nullptr,    budget.device(),
                                 python_host(),      /*fuses_update=*/true};
  const py::gil_scoped_release no_gil;
  with_os_errors([&] { budget.train(state, {other_bytes, accumulates, is_resumed}); });
}

/// With a line for the budget, if there is one.
py::tuple report_of_script(const Enabled& enabled, const LoopBudget* budget) {
  Report report = enabled.report();
  if (budget) report.features.push_back({"memory budget", budget->describe()});
  return from_report(report);
}

}  // namespace

void bind_scripts(py::module_& module) {
  py::class_<Enabled>(module, "Enabled")
      .def(py::init(guarded([] { return std::make_unique<Enabled>(); })))
      .def("disable", guarded(&Enabled::disable))
      .def("report", guarded(&report_of_script));
  module.def("try_norm", unlocked([](const std::vector<at::Tensor>& gradients) {
               return optim::try_norm(gradients);
             }));
  module.def("try_to_clip", unlocked([](const std::vector<at::Tensor>& gradients,
                                        const at::Tensor& norm, double max_norm) {
               return optim::try_to_clip(gradients, norm, max_norm);
             }));
  py::class_<LoopBudget>(module, "LoopBudget")
      .def(py::init(guarded(&make_loop_budget)))
      .def("enter", unlocked(&LoopBudget::enter))
      .def("leave", guarded(&LoopBudget::leave))
      .def("train", guarded(&train_within))
      .def("begin_pass", guarded(raising_os_errors(&LoopBudget::begin_pass)))
      .def("end_forward", guarded(raising_os_errors(&LoopBudget::end_forward)))
      .def("end_pass", guarded(raising_os_errors(&LoopBudget::end_pass)))
      .def("abandon_pass", guarded(&LoopBudget::abandon_pass));
}

}  // namespace stoker::python
