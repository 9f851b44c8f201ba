#pragma once

// How calls cross between Python and the engine, in both directions.

#include <pybind11/functional.h>
#include <pybind11/stl/filesystem.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include <functional>
#include <memory>
#include <optional>
#include <type_traits>

#include "stoker/core/host.h"
#include "stoker/core/model.h"
#include "stoker/core/overloaded.h"
#include "stoker/core/state.h"
#include "stoker/optim/optimizer.h"
#include "stoker/optimizers.h"
#include "stoker/report.h"
#include "trees.h"

namespace stoker::python {

void bind_config(py::module_& module);
void bind_state(py::module_& module);
void bind_ops(py::module_& module);
void bind_precision(py::module_& module);
void bind_optim(py::module_& module);
void bind_optimizer(py::module_& module);
void bind_quant(py::module_& module);
void bind_tree(py::module_& module);
void bind_data(py::module_& module);
void bind_logging(py::module_& module);
void bind_memory(py::module_& module);
void bind_distributed(py::module_& module);
void bind_planning(py::module_& module);
void bind_profile(py::module_& module);
void bind_accelerator(py::module_& module);
void bind_trainer(py::module_& module);
void bind_scripts(py::module_& module);

// Adapters of Python objects. They take the GIL as they need it. They hold their objects weakly,
// and the Python fronts hold them strongly, so that the collector can see any cycle.
std::shared_ptr<Model> adapt_model(py::handle module);
std::shared_ptr<Optimizer> adapt_optimizer(py::handle optimizer);
std::shared_ptr<Scheduler> adapt_scheduler(py::handle driver);
std::shared_ptr<Host> python_host();

/// Until `torch.cuda` knows that a GPU is in use, it holds seeds back, and checkpoints do not
/// replay that GPU's generator.
void start_devices_through_python();

/// Any value that `stoker._state` can encode, and the reverse. `name` is for errors.
State to_state(py::handle value, const std::string& name = "state");
py::object from_state(const State& state);

/// A report's text, and the facts in it, as `stoker.report.report_of` takes them.
py::tuple from_report(const Report& report);

/// A Json or a State, as Python's plain values, lists and dicts.
template <class List, class Dict>
py::object to_python(const auto& node) {
  return std::visit(Overloaded{[](const auto& plain) -> py::object { return py::cast(plain); },
                               [](const List& entries) -> py::object {
                                 py::list list;
                                 for (const auto& entry : entries)
                                   list.append(to_python<List, Dict>(entry));
                                 return list;
                               },
                               [](const Dict& entries) -> py::object {
                                 py::dict dict;
                                 for (const auto& [key, entry] : entries) {
                                   dict[py::str(key)] = to_python<List, Dict>(entry);
                                 }
                                 return dict;
                               }},
                    node.value());
}

/// `wrap(function)`, with the result kept outside torch's wrapper. That throws from a destructor if
/// warnings are errors, and GCC 12 then destroys a returned value twice.
template <class Result, class... Arguments>
auto wrapped(auto wrap, auto function, const std::function<Result(Arguments...)>* /*signature*/) {
  if constexpr (std::is_void_v<Result> || std::is_trivially_destructible_v<Result>) {
    return wrap(std::move(function));
  } else {
    return [wrap, function = std::move(function)](Arguments... arguments) {
      std::optional<Result> result;
      wrap([&] { result.emplace(std::invoke(function, std::forward<Arguments>(arguments)...)); })();
      return *std::move(result);  // NOLINT(bugprone-unchecked-optional-access)
    };
  }
}

template <class Function>
using Signature = decltype(std::function(torch::wrap_pybind_function(std::declval<Function>())))*;

/// A function or a method that passes torch's errors and warnings on to Python.
template <class Function>
auto guarded(Function function) {
  const auto wrap = [](auto inner) { return torch::wrap_pybind_function(std::move(inner)); };
  return wrapped(wrap, std::move(function), Signature<Function>{});
}

/// The same, with the GIL released.
template <class Function>
auto unlocked(Function function) {
  const auto wrap = [](auto inner) { return torch::wrap_pybind_function_no_gil(std::move(inner)); };
  return wrapped(wrap, std::move(function), Signature<Function>{});
}

/// Names from a damaged file, or of a file, need not be UTF-8. Needs the GIL.
py::object readable(const std::string& text);

/// Throws the OSError for it. Needs no GIL.
[[noreturn]] void raise_os_error(const std::system_error& error);

auto with_os_errors(const auto& work) {
  try {
    return work();
  } catch (const std::system_error& error) {
    raise_os_error(error);
  }
}

/// torch's handler keeps warnings until the call returns, which for `fit` may be in a month.
struct PromptWarnings final : c10::WarningHandler {
  void process(const c10::Warning& warning) override {
    const py::gil_scoped_acquire gil;
    py::module_::import("warnings").attr("warn")(readable(warning.msg()));
  }
};

/// Runs long work with files: without the GIL, with its warnings shown as they come, and with the
/// system's refusals as OSError.
auto with_files(const auto& work) {
  try {
    PromptWarnings warnings;
    const c10::WarningUtils::WarningHandlerGuard guard(&warnings);
    const py::gil_scoped_release no_gil;
    return with_os_errors(work);
  } catch (const c10::ValueError& error) {
    py::set_error(PyExc_ValueError, readable(error.what_without_backtrace()));
    throw py::error_already_set();
  }
}

/// `function`, with each call of it made by `around(call)`.
template <class Result, class... Arguments>
auto within(auto around, auto function, const std::function<Result(Arguments...)>* /*signature*/) {
  return [around, function](Arguments... arguments) {
    return around([&] { return std::invoke(function, std::forward<Arguments>(arguments)...); });
  };
}

/// For a function or a method that may meet a full disk.
template <class Function>
auto raising_os_errors(Function function) {
  return within([](auto call) { return with_os_errors(call); }, function, Signature<Function>{});
}

/// As `guarded`, for one that is to run `with_files`. So it must take no Python objects.
template <class Function>
auto on_files(Function function) {
  const auto around = [](auto call) { return with_files(call); };
  return guarded(within(around, function, Signature<Function>{}));
}

/// A C++ guard for the length of a `with` block, which ends it by calling `close()`.
template <class Guard>
struct Held {
  template <class Argument>
  explicit Held(Argument& argument) : guard(std::make_unique<Guard>(argument)) {}

  std::unique_ptr<Guard> guard;
};

template <class Guard>
void bind_guard(py::module_& module, const char* name) {
  py::class_<Held<Guard>>(module, name).def("close", [](Held<Guard>& held) { held.guard.reset(); });
}

/// An attribute's name for a path that every step takes. Python caches its look-ups only for names
/// that it has interned. Needs the GIL.
inline py::handle interned(const char* name) { return PyUnicode_InternFromString(name); }

/// Takes the GIL, calls a function of a Python module, and converts its result.
template <class Result = void>
Result call_python(const char* module, const char* function, const auto&... arguments) {
  const py::gil_scoped_acquire gil;
  return py::module_::import(module).attr(function)(arguments...).template cast<Result>();
}

/// A Python object that may be let go of on any thread, with or without the GIL.
class WeakObject {
 public:
  explicit WeakObject(py::handle object)
      : reference_(new py::weakref(object), [](const py::weakref* reference) {
          const py::gil_scoped_acquire gil;
          delete reference;
        }) {}

  /// Needs the GIL.
  py::object get() const {
    py::object object = (*reference_)();
    TORCH_INTERNAL_ASSERT(!object.is_none(), "a Python object died before its adapter");
    return object;
  }

  /// Takes the GIL, calls a method, and converts its result.
  template <class Result = void>
  Result call(const char* method, const auto&... arguments) const {
    const py::gil_scoped_acquire gil;
    return get().attr(method)(arguments...).template cast<Result>();
  }

  /// The same for a method that gives a state. `name` is for errors.
  State state(const char* method, const std::string& name) const {
    const py::gil_scoped_acquire gil;
    return to_state(get().attr(method)(), name);
  }

 private:
  std::shared_ptr<py::weakref> reference_;
};

}  // namespace stoker::python

template <>
struct pybind11::detail::type_caster<stoker::State> {
  PYBIND11_TYPE_CASTER(stoker::State, const_name("object"));

  bool load(handle source, bool /*convert*/) {
    value = stoker::python::to_state(source);
    return true;
  }

  static handle cast(const stoker::State& state, return_value_policy /*policy*/,
                     handle /*parent*/) {
    return stoker::python::from_state(state).release();
  }
};
