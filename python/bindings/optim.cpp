// Averages and schedules, and Python's schedulers behind the engine's interface.

#include "options.h"
#include "stoker/averages.h"
#include "stoker/core/text.h"

namespace stoker::python {
namespace {

using Device = std::optional<at::Device>;

void bind_ema(py::module_& module) {
  bind_guard<AveragedWeights>(module, "AveragedWeights");
  py::class_<EMA>(module, "EMA")
      .def(py::init(guarded([](const py::object& model, double decay, Device device, bool warmup) {
        return std::make_unique<EMA>(adapt_model(model), decay, device, warmup);
      })))
      .def("update", unlocked(&EMA::update))
      .def("swap", guarded([](EMA& ema) { return Held<AveragedWeights>(ema.averages()); }),
           py::keep_alive<0, 1>())
      .def("averages", [](const EMA& ema) { return ema.state_dict().averages; })
      .def("load",
           guarded([](EMA& ema, double decay, int64_t updates, NamedTensors averages, bool warmup) {
             ema.load_state_dict({decay, updates, std::move(averages), warmup});
           }))
      .def_property("decay", &EMA::decay, py::cpp_function(guarded(&EMA::set_decay)))
      .def_property_readonly("warmup", &EMA::warmup)
      .def_property_readonly("updates", &EMA::updates);
}

/// `run(announce)` announces each batch before its forward pass.
void finalize(SWA& swa, const std::optional<py::function>& run) {
  if (!run) return swa.finalize();
  swa.finalize_with([&](c10::function_ref<void(const Tree&)> announce) {
    (*run)(py::cpp_function([&](const Tree& batch) { announce(batch); }));
  });
}

void bind_swa(py::module_& module) {
  py::class_<SWA>(module, "SWA")
      .def(py::init(guarded(
          [](const py::object& model, const py::object& start_epoch, double lr, Device device) {
            int64_t start = 0;
            assign("swa_start_epoch", to_option("swa_start_epoch", start_epoch), start);
            return std::make_unique<SWA>(adapt_model(model), start, lr, device);
          })))
      .def("attach_optimizer", guarded([](SWA& swa, const py::object& optimizer) {
             swa.attach_optimizer(adapt_optimizer(optimizer));
           }))
      .def("update", unlocked(&SWA::update))
      .def("finalize", guarded(&finalize))
      .def("averages", [](const SWA& swa) { return swa.state_dict().averages; })
      .def("load", guarded([](SWA& swa, int64_t count, NamedTensors averages) {
             swa.load_state_dict({count, std::move(averages)});
           }))
      .def_property_readonly("count", &SWA::count);
}

/// Around a `stoker._scheduler.Driver`.
class PythonScheduler final : public Scheduler {
 public:
  explicit PythonScheduler(py::handle driver)
      : driver_(driver),
        name_(driver.attr("name").cast<std::string>()),
        follows_metric_(driver.attr("follows_metric").cast<bool>()) {}

  std::string name() const override { return name_; }
  bool follows_metric() const override { return follows_metric_; }
  bool usually_counts_epochs() const override { return read<bool>("usually_counts_epochs"); }
  std::optional<std::string> mode() const override {
    return read<std::optional<std::string>>("mode");
  }
  void step() override { driver_.call("step"); }
  void step_on(double value) override { driver_.call("step", value); }
  void refresh_learning_rates() override { driver_.call("refresh_learning_rates"); }

  bool can_step_tentatively() const override { return driver_.call<bool>("can_step_tentatively"); }

  std::function<void()> step_tentatively(Optimizer& /*optimizer*/) override {
    driver_.call("step_tentatively");
    return [this] { driver_.call("take_back"); };
  }

  State state_dict() const override { return driver_.state("state_dict", "the scheduler's state"); }
  void load_state_dict(const State& state) override { driver_.call("load_state_dict", state); }

 private:
  template <class Value>
  Value read(const char* attribute) const {
    const py::gil_scoped_acquire gil;
    return driver_.get().attr(attribute).cast<Value>();
  }

  WeakObject driver_;
  std::string name_;
  bool follows_metric_;
};

void bind_schedules(py::module_& module) {
  bind_options<Schedule>(module, "Schedule", "The shape of a learning-rate schedule.")
      .def("rates",
           guarded([](const Schedule& schedule, int64_t steps, const std::vector<double>& base) {
             at_least(0).check("last_epoch", steps);
             return schedule.rates(steps, base);
           }))
      .def("rests_at", &Schedule::rests_at)
      .def_static("names",
                  [] { return std::vector(Schedule::names().begin(), Schedule::names().end()); });
  bind_options<SchedulerConfig>(module, "SchedulerConfig", "A schedule, for OptimizerFactory.")
      .def("schedule", guarded(&SchedulerConfig::schedule));
}

void bind_optimizer_config(py::module_& module) {
  py::class_<OptimizerConfig>(module, "OptimizerConfig")
      .def(py::init(guarded(
          [](std::string name, const py::dict& options, std::optional<SchedulerConfig> scheduler) {
            return OptimizerConfig{std::move(name), to_options(options), std::move(scheduler)};
          })))
      .def_readonly("name", &OptimizerConfig::name)
      .def_property_readonly("scheduler",
                             [](const OptimizerConfig& config) { return config.scheduler; })
      .def("options", [](const OptimizerConfig& config) { return from_options(config.options); })
      .def("options_with_learning_rate", guarded([](const OptimizerConfig& config) {
             return from_options(config.options_with_learning_rate());
           }))
      .def("plain_name", &OptimizerConfig::plain_name)
      .def("to_json", guarded(&OptimizerConfig::to_json))
      .def_static("from_json", guarded([](const py::object& source) {
                    return OptimizerConfig::from_json(config_text(source));
                  }));
  module.def("plain_name", &plain_name);
  module.def("refuse_name", guarded([](std::string_view kind, std::string_view name,
                                       const std::vector<std::string>& known) {
               refuse_name(kind, name, std::vector<std::string_view>(known.begin(), known.end()));
             }));
}

}  // namespace

std::shared_ptr<Scheduler> adapt_scheduler(py::handle driver) {
  return driver.is_none() ? nullptr : std::make_shared<PythonScheduler>(driver);
}

void bind_optim(py::module_& module) {
  bind_ema(module);
  bind_swa(module);
  bind_schedules(module);
  bind_optimizer_config(module);
}

}  // namespace stoker::python
