#include "stoker/dispatch/saved_tensors.h"

#include <ATen/SavedTensorHooks.h>
#include <torch/csrc/autograd/engine.h>

#include <mutex>

#include "stoker/dispatch/lazy_tensor.h"

namespace stoker::dispatch {
namespace {

namespace autograd = torch::autograd;

thread_local SavedTensors* innermost_saver = nullptr;

size_t python_hooks() { return at::SavedTensorDefaultHooks::get_tls_state().stack.size(); }

class Hooks final : public autograd::SavedVariableHooks {
 public:
  void call_pack_hook(const at::Tensor& tensor) override {
    // As an op, detach would rearrange a channels-last tensor.
    unpack_ =
        SavedTensors::current()->pack(is_ordinary(tensor) ? tensor.tensor_data() : tensor.detach());
  }
  at::Tensor call_unpack_hook() override { return unpack_(); }

 private:
  Unpack unpack_;
};

using autograd::Engine;

/// Passes work on to the engine that was there. `execute` has other arguments in other releases.
template <class Execute = decltype(&Engine::execute)>
class Relay;

template <class... Arguments>
class Relay<autograd::variable_list (Engine::*)(Arguments...)> : public Engine {
 public:
  autograd::variable_list execute(Arguments... arguments) override {
    return real->execute(arguments...);
  }

  std::unique_ptr<autograd::AnomalyMetadata> make_anomaly_metadata() override {
    return real->make_anomaly_metadata();
  }

#if __has_include(<torch/csrc/autograd/node_creation_hook.h>)
  std::vector<std::unique_ptr<autograd::NodeCreationHook>> get_node_creation_hooks() override {
    return real->get_node_creation_hooks();
  }
#endif

 protected:
  Engine* real = &Engine::get_default_engine();
};

/// Autograd asks its default engine for each saved tensor's hooks. This one stands in front of the
/// real engine, and leaves all else to it.
class FrontEngine final : public Relay<> {
 public:
  static void install() {
    static FrontEngine& engine = *new FrontEngine;  // An engine must outlive every thread.
    static std::once_flag once;
    std::call_once(once,
                   [] { autograd::set_default_engine_stub([]() -> Engine& { return engine; }); });
  }

  std::unique_ptr<autograd::SavedVariableHooks> get_default_saved_variable_hooks() override {
    const SavedTensors* current = SavedTensors::current();
    if (current && current->takes_tensors()) return std::make_unique<Hooks>();
    return real->get_default_saved_variable_hooks();
  }
};

}  // namespace

SavedTensors::SavedTensors(Pack pack) : pack_(std::move(pack)), python_hooks_(python_hooks()) {
  FrontEngine::install();
  outer_ = std::exchange(innermost_saver, this);
}

SavedTensors::~SavedTensors() {
  // Python's scopes are closed by hand, and a generator may close one out of turn.
  SavedTensors** link = &innermost_saver;
  while (*link && *link != this) link = &(*link)->outer_;
  if (*link) *link = outer_;
}

const SavedTensors* SavedTensors::current() {
  return innermost_saver && python_hooks() <= innermost_saver->python_hooks_ ? innermost_saver
                                                                             : nullptr;
}

bool has_saved_tensor_hooks() {
  return Engine::get_default_engine().get_default_saved_variable_hooks() != nullptr;
}

const void* innermost_python_hook() {
  const auto& hooks = at::SavedTensorDefaultHooks::get_tls_state().stack;
  return hooks.empty() ? nullptr : hooks.top().first.ptr(&hooks.top().first.pyinterpreter());
}

PythonHooksGuard::PythonHooksGuard() : before_(python_hooks()) {}

PythonHooksGuard::~PythonHooksGuard() {
  while (python_hooks() > before_) at::SavedTensorDefaultHooks::pop_hooks();
}

}  // namespace stoker::dispatch
