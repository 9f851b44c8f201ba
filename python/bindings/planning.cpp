// Memory plans, formulas and offloading.

#include "options.h"
#include "stoker/accelerator.h"
#include "stoker/memory.h"

namespace stoker::python {
namespace {

py::dict parts_of(const TrainingPlan& plan) {
  using namespace pybind11::literals;
  const TrainingPlan::Parts& parts = plan.parts;
  return py::dict("weights"_a = parts.weights, "gradients"_a = parts.gradients,
                  "optimizer"_a = parts.optimizer, "batch"_a = parts.batch,
                  "activations"_a = parts.activations, "working"_a = parts.working);
}

TrainingPlan plan_batch(const py::object& model, const py::object& optimizer, const Tree& batch,
                        const py::function& forward, const py::object& budget,
                        const AcceleratorConfig& config, EMA* ema) {
  const ModelRef adapted = adapt_model(model);
  const OptimizerRef stepper = adapt_optimizer(optimizer);
  const PlanOptions options{to_option("budget", budget), config, ema, python_host()};
  return with_files([&] { return plan(adapted, stepper, batch, adapt_forward(forward), options); });
}

int64_t find_size(const py::object& model, const py::object& optimizer,
                  const std::function<Tree(int64_t)>& make_batch, const py::function& forward,
                  const py::object& budget, const AcceleratorConfig& config, EMA* ema,
                  std::optional<int64_t> most) {
  const ModelRef adapted = adapt_model(model);
  const OptimizerRef stepper = adapt_optimizer(optimizer);
  const PlanOptions options{to_option("budget", budget), config, ema, python_host()};
  return with_files([&] {
    return find_batch_size(adapted, stepper, make_batch, adapt_forward(forward), options, most);
  });
}

void bind_plans(py::module_& module) {
  using Plan = TrainingPlan;
  py::class_<Plan>(module, "TrainingPlan", "How a run is to fit its memory, and what it will need.")
      .def_readonly("batch_size", &Plan::batch_size)
      .def_readonly("grad_accum_steps", &Plan::grad_accum_steps)
      .def_readonly("recomputed_blocks", &Plan::recomputed_blocks)
      .def_readonly("offload_optimizer", &Plan::offload_optimizer)
      .def_readonly("offload_weights", &Plan::offload_weights)
      .def_readonly("use_amp", &Plan::use_amp)
      .def_readonly("budget_bytes", &Plan::budget_bytes)
      .def_readonly("reason", &Plan::reason)
      .def_property_readonly("gradient_checkpointing", &Plan::gradient_checkpointing)
      .def_property_readonly("offload_activations", &Plan::offload_activations)
      .def_property_readonly("peak_bytes", &Plan::peak_bytes)
      .def_property_readonly("parts", &parts_of)
      .def("__repr__", &Plan::text)
      .attr("__module__") = "stoker";
  module.def("plan", guarded(&plan_batch));
  module.def("find_batch_size", guarded(&find_size));
}

void bind_formulas(py::module_& module) {
  const FormulaOptions usual;
  // Each function ends in the same keywords.
  const auto define = [&](const char* name, auto function, const char* doc, const auto&... first) {
    module.def(
        name, guarded(function), first..., py::kw_only(), py::arg("vocab_size") = usual.vocab_size,
        py::arg("gradient_checkpointing") = usual.gradient_checkpointing,
        py::arg("use_amp") = usual.use_amp, py::arg("grad_accum_steps") = usual.grad_accum_steps,
        py::arg("saved_widths") = usual.saved_widths,
        py::arg("optimizer_states") = usual.optimizer_states, doc);
  };
  const py::arg model_bytes("model_bytes");
  const py::arg batch_size("batch_size");
  const py::arg max_len("max_len");
  const py::arg d_model("d_model");
  const py::arg layers("total_layers");
  const py::arg_v budget("budget", py::none());
  define(
      "estimate_training_vram",
      [](int64_t bytes, int64_t batch, int64_t length, int64_t width, int64_t depth, int64_t words,
         bool recomputes, bool amp, int64_t window, double saved, double states) {
        return estimate_training_vram(bytes, batch, length, width, depth,
                                      {words, recomputes, amp, window, saved, states});
      },
      "The peak of a transformer's whole update in bytes, by formula.", model_bytes, batch_size,
      max_len, d_model, layers);
  define(
      "suggest_batch_size",
      [](int64_t bytes, int64_t length, int64_t width, int64_t depth, const py::object& limit,
         int64_t words, bool recomputes, bool amp, int64_t window, double saved, double states) {
        return suggest_batch_size(bytes, length, width, depth, to_option("budget", limit),
                                  {words, recomputes, amp, window, saved, states});
      },
      "The largest batch that the formula puts within the budget.", model_bytes, max_len, d_model,
      layers, budget);
  define(
      "plan_training",
      [](const MemoryProfile& profile, int64_t bytes, int64_t batch, int64_t length, int64_t width,
         int64_t depth, const py::object& limit, int64_t words, bool recomputes, bool amp,
         int64_t window, double saved, double states) {
        return plan_training(profile, bytes, batch, length, width, depth,
                             to_option("budget", limit),
                             {words, recomputes, amp, window, saved, states});
      },
      "How to fit a transformer's batch in the profile's free memory, by formula.",
      py::arg("profile"), model_bytes, batch_size, max_len, d_model, layers, budget);
}

OffloadOptions offload_options(at::Device device, double percent, bool pins,
                               const py::object& budget, const std::optional<Path>& spill_dir,
                               const py::object& ram_budget) {
  return {device,    percent,
          pins,      to_option("budget", budget),
          spill_dir, to_option("ram_budget", ram_budget)};
}

py::dict stats_of(const RAMVRAM& store) {
  using namespace pybind11::literals;
  const RAMVRAM::Stats& stats = store.stats();
  return py::dict("on_device"_a = stats.on_device, "offloaded"_a = stats.offloaded,
                  "device_bytes"_a = stats.device_bytes,
                  "offloaded_bytes"_a = stats.offloaded_bytes, "limit_bytes"_a = stats.limit_bytes,
                  "offloads"_a = stats.offloads, "restores"_a = stats.restores);
}

Tree run_offloaded(RAMVRAMModel& model, const Tree& inputs, const Forward& forward) {
  return with_os_errors([&] { return model.run(forward, inputs); });
}

void bind_offload(py::module_& module) {
  py::class_<OffloadOptions>(module, "OffloadOptions").def(py::init(guarded(&offload_options)));
  py::class_<RAMVRAM>(module, "RAMVRAM")
      .def(py::init(guarded([](const OffloadOptions& options) {
        return with_files([&] { return std::make_unique<RAMVRAM>(options); });
      })))
      .def("store", guarded(raising_os_errors(&RAMVRAM::store)))
      .def("get", guarded(raising_os_errors(&RAMVRAM::get)))
      .def("offload", guarded(raising_os_errors(&RAMVRAM::offload)))
      .def("offload_oldest", guarded(raising_os_errors(&RAMVRAM::offload_oldest)))
      .def("remove", guarded(raising_os_errors(&RAMVRAM::remove)))
      .def("clear", &RAMVRAM::clear)
      .def("contains", &RAMVRAM::contains)
      .def("stats", &stats_of)
      .def("usage", &RAMVRAM::usage)
      .def("report", &RAMVRAM::report);
  py::class_<RAMVRAMModel>(module, "RAMVRAMModel")
      .def(py::init(guarded([](const py::object& model, const OffloadOptions& options) {
        const ModelRef adapted = adapt_model(model);
        return with_files([&] { return std::make_unique<RAMVRAMModel>(adapted, options); });
      })))
      .def("run", guarded(&run_offloaded))
      .def("report", guarded(&RAMVRAMModel::report))
      .def_property_readonly("device", &RAMVRAMModel::device);
}

}  // namespace

void bind_planning(py::module_& module) {
  bind_plans(module);
  bind_formulas(module);
  bind_offload(module);
}

}  // namespace stoker::python
