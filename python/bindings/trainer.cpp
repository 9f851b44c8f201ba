#include "options.h"
#include "stoker/engine/engine.h"
#include "stoker/trainer/run.h"
#include "stoker/trainer/signals.h"

namespace stoker::python {
namespace {

using Loader = std::shared_ptr<Batches>;

/// Passes every hook to a `stoker.trainer.hooks.Hooks`.
class PythonTrainer final : public Trainer {
 public:
  PythonTrainer(py::handle hooks, std::shared_ptr<Accelerator> accelerator, SWA* swa,
                TrainerConfig config)
      : Trainer(std::move(accelerator), {.swa = swa}, std::move(config)), hooks_(hooks) {
    add_on(std::make_shared<Events>(hooks_));
  }

  Tree train_step(const Tree& batch) override {
    const py::gil_scoped_acquire gil;
    return to_tree(hooks_.get().attr("train_step")(batch));
  }

  Tree test_step(const Tree& batch) override {
    const py::gil_scoped_acquire gil;
    return to_tree(hooks_.get().attr("test_step")(batch));
  }

  Tree predict_step(const Tree& batch) override {
    const py::gil_scoped_acquire gil;
    return carrying({}, hooks_.get().attr("predict_step")(batch));
  }

  Metrics test_end() override { return hooks_.call<Metrics>("test_end"); }

  Tree run_batch(const Tree& batch) override {
    const py::gil_scoped_acquire gil;
    static const py::handle name = interned("run_batch");
    const py::object step = hooks_.get().attr(name)(batch);
    return carrying(to_tree(step), step);
  }

  void logging(const Tree& step) override {
    const py::gil_scoped_acquire gil;
    static const py::handle name = interned("logging");
    hooks_.get().attr("trainer").attr(name)(carried_by(step));
  }

 private:
  class Events final : public AddOn {
   public:
    explicit Events(WeakObject hooks) : hooks_(std::move(hooks)) {}

    void on_fit_start(Trainer& /*trainer*/) override { tell("on_fit_start"); }
    void on_validation(Trainer& /*trainer*/, const Metrics& metrics) override {
      tell("on_validation", metrics);
    }
    void on_epoch_end(Trainer& /*trainer*/, const Metrics& metrics) override {
      tell("on_epoch_end", metrics);
    }
    void on_best(Trainer& /*trainer*/) override { tell("on_best"); }
    void on_fit_end(Trainer& /*trainer*/) override { tell("on_fit_end"); }

   private:
    void tell(const char* event, const auto&... metrics) const {
      const py::gil_scoped_acquire gil;
      hooks_.get().attr("trainer").attr(event)(py::dict(py::cast(metrics))...);
    }

    WeakObject hooks_;
  };

  WeakObject hooks_;
};

/// `fit`, or with `epochs`, `run`. Returns the signal that stopped it, or 0.
int train(Trainer& trainer, const py::object& epochs, const Loader& loader,
          const Loader& val_loader) {
  std::optional<int64_t> count;
  assign("n_epoch", to_option("n_epoch", epochs), count);
  trainer.task().train_loader = loader;
  trainer.task().val_loader = val_loader;
  try {
    with_files([&] { count ? trainer.run(*count, loader, val_loader) : trainer.fit(); });
  } catch (const Stopped& stopped) {
    return stopped.signal();
  }
  return 0;
}

std::optional<std::tuple<double, int64_t, int64_t>> best_of(const Trainer& trainer) {
  const std::optional<Best>& best = trainer.best();
  if (!best) return std::nullopt;
  return std::tuple(best->value, best->epoch, best->place.updates);
}

std::unique_ptr<Trainer> make_trainer(const py::object& hooks,
                                      std::shared_ptr<Accelerator> accelerator, SWA* swa,
                                      const TrainerConfig& config) {
  return std::make_unique<PythonTrainer>(hooks, std::move(accelerator), swa, config);
}

}  // namespace

void bind_trainer(py::module_& module) {
  bind_options<TrainerConfig>(module, "TrainerConfig", "The options of a Trainer's loop.");
  py::class_<Trainer>(module, "Trainer")
      .def(py::init(guarded(&make_trainer)), py::keep_alive<1, 3>(), py::keep_alive<1, 4>())
      .def("train", guarded(&train))
      .def("validate", on_files([](Trainer& trainer, const Loader& loader) {
             return trainer.validate(loader);
           }))
      .def("inference", on_files([](Trainer& trainer, const Loader& loader) {
             return trainer.inference(loader);
           }))
      .def("as_output", guarded([](const Trainer& trainer, const at::Tensor& tensor) {
             return trainer.accelerator().engine().context.as_output(tensor);
           }))
      .def("load_best", on_files(&Trainer::load_best))
      .def("save", on_files(&Trainer::save))
      .def("load", on_files(&Trainer::load))
      .def("load_parts", on_files([](Trainer& trainer, const State& parts, const Path& source) {
             trainer::Run& run = trainer.internals();
             run.check_can_load();
             const auto on_disk = run.engine.checkpointer.spill_copies();
             run.load(parts, source);
           }))
      .def("add_logger", guarded(&Trainer::add_logger))
      .def("log", &Trainer::log)
      .def("stop", &Trainer::stop)
      .def("history", guarded(&Trainer::history))
      .def("best", &best_of)
      .def(
          "config", [](Trainer& trainer) { return &trainer.config(); },
          py::return_value_policy::reference_internal)
      .def_property_readonly("epoch", &Trainer::epoch)
      .def_property_readonly("stopped_early", &Trainer::has_stopped_early);
  py::class_<StateManager, std::shared_ptr<StateManager>>(module, "StateManager")
      .def(py::init(on_files([](const Path& directory, const std::string& format) {
        return std::make_shared<StateManager>(directory, format);
      })))
      .def("attach", guarded([](const std::shared_ptr<StateManager>& manager, Trainer& trainer) {
             trainer.add_on(manager);
           }))
      .def("save_state", on_files(&StateManager::save_state))
      .def("load_state", on_files(&StateManager::load_state))
      .def("save_optimizer", on_files(&StateManager::save_optimizer))
      .def("save_scheduler", on_files(&StateManager::save_scheduler))
      .def("save_model", on_files(&StateManager::save_model));
  module.def("note_signal", &trainer::StopSignals::note);
  module.def("shield_worker", &trainer::shield_worker);
}

}  // namespace stoker::python
