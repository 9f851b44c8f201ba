#pragma once

#include "stoker/ops/route.h"

namespace stoker::ops {

/// A Route for a leaf op that writes to an argument and returns it: an in-place or an `out=` form.
/// `Ours` returns a Routed<at::Tensor>, and has written to that argument unless it declines.
template <class Op, auto Ours, class Schema = typename Op::schema>
class WritingRoute;

template <class Op, auto Ours, class... Arguments>
class WritingRoute<Op, Ours, at::Tensor&(Arguments...)> {
 public:
  WritingRoute() noexcept { number_ = dispatch::add_route(Op::name, &install); }

 private:
  static at::Tensor& call(c10::DispatchKeySet keys, Arguments... arguments) {
    const dispatch::ScopeSettings* scope = dispatch::current_scope();
    if (scope && scope->kernels && !dispatch::is_jit_tracing() &&
        detail::count(Ours(arguments...), *scope, number_)) {
      return std::get<at::Tensor&>(std::tie(arguments...));
    }
    return Op::redispatch(keys & detail::kBackends, arguments...);
  }

  static void install() {
    detail::register_kernel<Op>(c10::DispatchKey::BackendSelect, TORCH_FN(call));
  }

  static inline int number_ = 0;
};

}  // namespace stoker::ops
