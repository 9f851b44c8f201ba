#include "options.h"
#include "state.h"
#include "stoker/engine/engine.h"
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
    return to_batch(hooks_.get().attr("predict_step")(batch));
  }

  Metrics test_end() override {
    const py::gil_scoped_acquire gil;
    return hooks_.get().attr("test_end")().cast<Metrics>();
  }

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
int train(PythonTrainer& trainer, const py::object& epochs, const Loader& loader,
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

std::optional<std::tuple<double, int64_t, int64_t>> best_of(const PythonTrainer& trainer) {
  const std::optional<Best>& best = trainer.best();
  if (!best) return std::nullopt;
  return std::tuple(best->value, best->epoch, best->place.updates);
}

void bind_loop(py::module_& module) {
  using Self = PythonTrainer;
  py::class_<Self>(module, "Trainer")
      .def(py::init(guarded([](const py::object& hooks, std::shared_ptr<Accelerator> accelerator,
                               SWA* swa, const TrainerConfig& config) {
             return std::make_unique<Self>(hooks, std::move(accelerator), swa, config);
           })),
           py::keep_alive<1, 3>(), py::keep_alive<1, 4>())
      .def("train", guarded(&train))
      .def("validate", guarded([](Self& trainer, const Loader& loader) {
             return result_with_files([&] { return trainer.validate(loader); });
           }))
      .def("inference", guarded([](Self& trainer, const Loader& loader) {
             return result_with_files([&] { return trainer.inference(loader); });
           }))
      .def("as_output", guarded([](const Self& trainer, const at::Tensor& tensor) {
             return trainer.accelerator().engine().context.as_output(tensor);
           }))
      .def("load_best", guarded([](Self& trainer) { with_files([&] { trainer.load_best(); }); }))
      .def("save", guarded([](Self& trainer, const Path& directory, bool background) {
             with_files([&] { trainer.save(directory, background); });
           }))
      .def("load", guarded([](Self& trainer, const Path& directory) {
             with_files([&] { trainer.load(directory); });
           }))
      .def("add_logger", guarded([](Self& trainer, std::shared_ptr<Logger> logger) {
             trainer.add_logger(std::move(logger));
           }))
      .def("log", [](Self& trainer, const Metrics& values) { trainer.log(values); })
      .def("stop", [](Self& trainer) { trainer.stop(); })
      .def("history", guarded([](const Self& trainer) { return trainer.history(); }))
      .def("best", &best_of)
      .def(
          "config", [](Self& trainer) { return &trainer.config(); },
          py::return_value_policy::reference_internal)
      .def_property_readonly("epoch", [](const Self& trainer) { return trainer.epoch(); })
      .def_property_readonly("stopped_early",
                             [](const Self& trainer) { return trainer.has_stopped_early(); });
}

void bind_state_manager(py::module_& module) {
  const auto on_trainer = [](auto method) {
    return guarded([method](StateManager& manager, PythonTrainer& trainer) {
      with_files([&] { (manager.*method)(trainer); });
    });
  };
  const auto path_on_trainer = [](auto method) {
    return guarded([method](StateManager& manager, PythonTrainer& trainer,
                            const StateManager::Encode& encode) {
      return result_with_files([&] { return (manager.*method)(trainer, encode); });
    });
  };
  py::class_<StateManager, std::shared_ptr<StateManager>>(module, "StateManager")
      .def(py::init(guarded([](const Path& directory, const std::string& format) {
        return result_with_files([&] { return std::make_shared<StateManager>(directory, format); });
      })))
      .def("attach", guarded([](const std::shared_ptr<StateManager>& manager,
                                PythonTrainer& trainer) { trainer.add_on(manager); }))
      .def("save_state", on_trainer(&StateManager::save_state))
      .def("load_state", on_trainer(&StateManager::load_state))
      .def("save_optimizer", path_on_trainer(&StateManager::save_optimizer))
      .def("save_scheduler", path_on_trainer(&StateManager::save_scheduler))
      .def("save_model",
           guarded([](StateManager& manager, PythonTrainer& trainer, const std::string& name) {
             return result_with_files([&] { return manager.save_model(trainer, name); });
           }));
}

}  // namespace

void bind_trainer(py::module_& module) {
  bind_options<TrainerConfig>(module, "TrainerConfig", "The options of a Trainer's loop.");
  bind_loop(module);
  bind_state_manager(module);
  module.def("note_signal", &trainer::StopSignals::note);
  module.def("shield_worker", &trainer::shield_worker);
}

}  // namespace stoker::python
