#pragma once

#include <pybind11/functional.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include <functional>
#include <memory>
#include <optional>
#include <type_traits>

#include "stoker/core/host.h"
#include "stoker/core/model.h"
#include "stoker/optim/optimizer.h"
#include "stoker/optimizers.h"
#include "trees.h"

namespace stoker::python {

void bind_config(py::module_& module);
void bind_state(py::module_& module);
void bind_runtime(py::module_& module);
void bind_ops(py::module_& module);
void bind_precision(py::module_& module);
void bind_optim(py::module_& module);
void bind_optimizer(py::module_& module);
void bind_arguments(py::module_& module);
void bind_quant(py::module_& module);
void bind_tree(py::module_& module);
void bind_data(py::module_& module);
void bind_logging(py::module_& module);
void bind_memory(py::module_& module);
void bind_distributed(py::module_& module);
void bind_planning(py::module_& module);
void bind_profile(py::module_& module);
void bind_counts(py::module_& module);
void bind_accelerator(py::module_& module);
void bind_trainer(py::module_& module);

// Adapters of Python objects. They take the GIL as they need it. They hold their objects weakly,
// and the Python fronts hold them strongly, so that the collector can see any cycle.
std::shared_ptr<Model> adapt_model(py::handle module);
std::shared_ptr<Optimizer> adapt_optimizer(py::handle optimizer);
std::shared_ptr<Scheduler> adapt_scheduler(py::handle driver);
std::shared_ptr<Host> python_host();

using Leaves = std::vector<at::Tensor>;

inline Tree tree_of(const Leaves& leaves) { return Tree::List(leaves.begin(), leaves.end()); }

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

/// Passes torch's errors and warnings on to Python.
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

 private:
  std::shared_ptr<py::weakref> reference_;
};

}  // namespace stoker::python
