#pragma once

// Two spare dispatch keys above autograd, by which ops come to Stoker first. One is carried by
// tensors, and the other is a mode of a thread.

#include <c10/core/impl/LocalDispatchKeySet.h>

#include <atomic>
#include <memory>

#include "stoker/core/tensors.h"
#include "stoker/dispatch/boxed.h"

namespace stoker::dispatch {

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
