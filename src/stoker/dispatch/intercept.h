#pragma once

// Two spare dispatch keys above autograd, by which ops come to Stoker first. One is carried by
// tensors, and the other is a mode of a thread.

#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>
#include <ATen/core/stack.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/FunctionRef.h>

#include <atomic>
#include <memory>
#include <span>

#include "stoker/core/tensors.h"

namespace c10 {
class OperatorHandle;
}

namespace stoker::dispatch {

/// A call of any op, as the dispatcher's fallbacks get it: with its arguments on a stack.
/// A handler must leave the results in place of the arguments, by `run` or by `set_results`.
class BoxedOp {
 public:
  using Handler = void (*)(const BoxedOp&);

  BoxedOp(const c10::OperatorHandle& op, torch::jit::Stack& stack);

  const c10::FunctionSchema& schema() const { return schema_; }
  bool is_pointwise() const;

  std::span<c10::IValue> arguments() const {
    return std::span(stack_).last(schema_.arguments().size());
  }
  std::span<c10::IValue> results() const {
    return std::span(stack_).last(schema_.returns().size());
  }

  /// Dispatches the op anew, on the arguments as they are now.
  void run() const;

  /// True, for a handler that says whether it took the op.
  template <class... Results>
  bool set_results(Results... results) const {
    torch::jit::drop(stack_, schema_.arguments().size());
    torch::jit::push(stack_, std::move(results)...);
    return true;
  }

  /// These leave the arguments in place. The second calls the ops that torch builds this one from.
  at::Tensor result() const;
  at::Tensor result_of_composite() const;

 private:
  const c10::OperatorHandle& op_;
  const c10::FunctionSchema& schema_;
  torch::jit::Stack& stack_;
};

template <class Values>
void for_each_tensor(const Values& values, const auto& work) {
  for (const c10::IValue& value : values) {
    if (value.isTensor() && value.toTensor().defined()) work(value.toTensor());
    if (value.isList()) for_each_tensor(value.toListRef(), work);
  }
}

/// Replaces the tensor that `value` is, or those of the list that it is.
void replace_tensors(c10::IValue& value, c10::function_ref<at::Tensor(const at::Tensor&)> change);

/// Whether torch has a kernel of the op, as "aten::add", for the tensor's device.
bool has_kernel(const char* op, const at::Tensor& tensor);

/// Three kinds of tensor are *intercepted*: channels-last activations, deferred logits and
/// offloaded tensors. Every op on one goes to the handler for its kind.
inline bool is_intercepted(const at::Tensor& tensor) { return tensor.key_set().has(kInterceptKey); }
void start_intercepting(const at::Tensor& tensor);
void stop_intercepting(const at::Tensor& tensor);

/// While it lives, this thread's ops pass those handlers by.
struct NoInterceptGuard : c10::impl::ExcludeDispatchKeyGuard {
  NoInterceptGuard() : ExcludeDispatchKeyGuard(kInterceptKey) {}
  static bool is_active() { return c10::impl::tls_is_dispatch_key_excluded(kInterceptKey); }
};

struct Interceptor {
  bool (*owns)(const at::Tensor& tensor);
  BoxedOp::Handler run;
};

/// Each is set once, before any tensor of its kind is made.
inline std::atomic<const Interceptor*> deferred_interceptor = nullptr;
inline std::atomic<const Interceptor*> offloaded_interceptor = nullptr;

/// Who takes an op on these values. Null if the only intercepted ones are channels-last.
const Interceptor* interceptor_of(c10::ArrayRef<c10::IValue> values);

/// Registers the tensors' key. `channels_last` takes the ops that no `Interceptor` does.
void install_interception(BoxedOp::Handler channels_last);

/// While one lives, the handler gets every op of this thread and of any backward pass that it
/// starts, with the mode off meanwhile. They may end in any order.
class OpModeGuard {
 public:
  /// Registers the mode's key, for the process. Later calls do nothing.
  static void install(BoxedOp::Handler handler);

  static bool is_active();

  OpModeGuard();

 private:
  std::shared_ptr<c10::impl::IncludeDispatchKeyGuard> key_;  ///< One for all of a thread's guards.
};

struct NoOpModeGuard : c10::impl::ExcludeDispatchKeyGuard {
  NoOpModeGuard();
};

}  // namespace stoker::dispatch
