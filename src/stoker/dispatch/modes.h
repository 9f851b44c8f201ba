#pragma once

// The tracers, transforms and dispatch modes of this thread. None of them sees what a kernel
// writes.

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

namespace stoker::dispatch {

/// Whether `torch.jit.trace` is recording. It pauses within an op that it has recorded whole.
inline bool is_jit_tracing() {
  const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  return (keys.included_ - keys.excluded_).has(c10::DispatchKey::Tracer);
}

/// Whether ops are being recorded or transformed: by any of torch's tracers, or by functorch.
inline bool is_traced() {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet kTracers({Key::PythonDispatcher, Key::PreDispatch,
                                          Key::Functionalize, Key::FuncTorchDynamicLayerFrontMode,
                                          Key::FuncTorchDynamicLayerBackMode});
  return !(c10::impl::tls_local_dispatch_key_set().included_ & kTracers).empty() ||
         is_jit_tracing() ||
         c10::impl::TorchDispatchModeTLS::get_mode(c10::impl::TorchDispatchModeKey::PROXY);
}

/// The same, or any other dispatch mode.
inline bool is_under_mode() {
  return c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Python) || is_traced();
}

/// Whether forward-mode AD follows the tensor.
inline bool has_tangent(const at::Tensor& tensor) {
  return tensor.defined() && tensor._fw_grad(/*level=*/0).defined();
}

/// While it lives, this thread's ops meet no mode, tracer or autocast.
class NoModesGuard {
  c10::impl::ForceDispatchKeyGuard keys_{c10::default_included_set, c10::default_excluded_set};
};

/// The same, and autograd records none of them.
struct UntracedGuard {
  NoModesGuard no_modes;
  c10::NoGradGuard no_grad;
};

}  // namespace stoker::dispatch
