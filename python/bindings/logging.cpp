#include "stoker/logging.h"

#include "bindings.h"
#include "stoker/logging/secrets.h"

namespace stoker::python {
namespace {

/// Around a `stoker.loggers.Logger`.
class PythonLogger final : public Logger {
 public:
  explicit PythonLogger(py::handle logger)
      : logger_(logger), name_(logger.attr("name").cast<std::string>()) {}

  std::string name() const override { return name_; }

  std::optional<LastSteps> begin(const RunInfo& run) override {
    const py::gil_scoped_acquire gil;
    return call("begin", run.id, run.directory).cast<std::optional<LastSteps>>();
  }

  void log(const Record& record) override {
    const py::gil_scoped_acquire gil;
    call("log", record.step, py::dict(py::cast(record.values)));
  }

  void end_as(RunStatus status) override {
    const py::gil_scoped_acquire gil;
    call("end_as", status == RunStatus::finished ? "finished"
                   : status == RunStatus::failed ? "failed"
                                                 : "killed");
  }

 private:
  /// A failure is passed on as the logger itself words it, which leaves out its secrets.
  py::object call(const char* method, const auto&... arguments) const {
    try {
      return logger_.get().attr(method)(arguments...);
    } catch (const py::error_already_set& error) {
      const auto text = logger_.get().attr("describe_failure")(error.value()).cast<std::string>();
      if (error.matches(PyExc_KeyboardInterrupt)) PyErr_SetInterrupt();
      throw std::runtime_error(text);
    }
  }

  WeakObject logger_;
  std::string name_;
};

}  // namespace

void bind_logging(py::module_& module) {
  py::class_<Logger, std::shared_ptr<Logger>>(module, "Logger")
      .def(py::init([](const py::object& logger) -> std::shared_ptr<Logger> {
        return std::make_shared<PythonLogger>(logger);
      }));
  module.def("tensorboard_logger", [](std::optional<Path> log_dir) -> std::shared_ptr<Logger> {
    return std::make_shared<TensorBoardLogger>(std::move(log_dir));
  });
  module.def("names_a_secret", &logging::names_a_secret);
  module.def("without_secrets", &logging::without_secrets);
  module.def("write_report", on_files(&write_report), py::arg("run_dir"),
             py::arg("page") = py::none(),
             "Write one HTML page of a run's curves, and return its path.");
}

}  // namespace stoker::python
