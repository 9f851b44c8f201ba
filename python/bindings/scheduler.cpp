// Python's schedulers, behind the engine's interface.

#include "state.h"

namespace stoker::python {
namespace {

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
  void step() override { call("step"); }
  void step_on(double value) override { call("step", value); }
  void refresh_learning_rates() override { call("refresh_learning_rates"); }

  bool can_step_tentatively() const override {
    const py::gil_scoped_acquire gil;
    return driver_.get().attr("can_step_tentatively")().cast<bool>();
  }

  std::function<void()> step_tentatively(Optimizer& /*optimizer*/) override {
    call("step_tentatively");
    return [this] { call("take_back"); };
  }

  State state_dict() const override {
    const py::gil_scoped_acquire gil;
    return to_state(driver_.get().attr("state_dict")(), "the scheduler's state");
  }

  void load_state_dict(const State& state) override {
    const py::gil_scoped_acquire gil;
    call("load_state_dict", from_state(state));
  }

 private:
  template <class Value>
  Value read(const char* attribute) const {
    const py::gil_scoped_acquire gil;
    return driver_.get().attr(attribute).cast<Value>();
  }

  void call(const char* method, const auto&... arguments) const {
    const py::gil_scoped_acquire gil;
    driver_.get().attr(method)(arguments...);
  }

  WeakObject driver_;
  std::string name_;
  bool follows_metric_;
};

}  // namespace

std::shared_ptr<Scheduler> adapt_scheduler(py::handle driver) {
  return driver.is_none() ? nullptr : std::make_shared<PythonScheduler>(driver);
}

}  // namespace stoker::python
