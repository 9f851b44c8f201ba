#pragma once

// Routes that stand in front of one of torch's own kernels, and call it for whatever they decline.

#include <ATen/core/boxing/impl/boxing.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "stoker/dispatch/autocast.h"
#include "stoker/ops/route.h"

namespace stoker::ops {

/// Before torch's autocast casts the arguments, for kernels that convert as they read. `Ours` gets
/// autocast's type, and runs with it off.
struct BeforeAutocast {
  static constexpr c10::DispatchKey kKey = c10::DispatchKey::AutocastCPU;

  static std::optional<at::ScalarType> type_in(const dispatch::ScopeSettings& scope) {
    return scope.kernels ? dispatch::autocast_type(at::kCPU) : std::nullopt;
  }
};

/// Before torch's autograd, in a scope with FP8. `Ours` gets the FP8 type.
struct BeforeAutogradInFp8 {
  static constexpr c10::DispatchKey kKey = c10::DispatchKey::AutogradCPU;

  static std::optional<at::ScalarType> type_in(const dispatch::ScopeSettings& scope) {
    return scope.fp8;
  }
};

template <class Place>
inline constexpr bool kIsBeforeAutocast =
    Place::kKey == c10::DispatchKey::AutocastCPU || Place::kKey == c10::DispatchKey::AutocastCUDA ||
    Place::kKey == c10::DispatchKey::AutocastPrivateUse1;

/// Sends `Op` to `Ours(type, arguments...)` at a `Place`. `Ours` must record its own backward.
/// `First(arguments...)`, if there is one, may take a call before that, in any scope.
template <class Op, class Place, auto Ours, auto First = nullptr,
          class Schema = typename Op::schema>
class FrontRoute;

template <class Op, class Place, auto Ours, auto First, class Result, class... Arguments>
class FrontRoute<Op, Place, Ours, First, Result(Arguments...)> {
 public:
  FrontRoute() noexcept { number_ = dispatch::add_route(Op::name, &install); }

 private:
  // NOLINTNEXTLINE(performance-unnecessary-value-param): the dispatcher fixes the signature.
  static Result call(c10::DispatchKeySet keys, Arguments... arguments) {
    const dispatch::ScopeSettings* scope = dispatch::current_scope();
    if constexpr (!std::is_null_pointer_v<decltype(First)>) {
      if (scope && !detail::is_watched(arguments...)) {
        if (auto result = detail::count(First(arguments...), *scope, number_))
          return std::move(*result);
      }
    }
    const std::optional<at::ScalarType> type = scope ? Place::type_in(*scope) : std::nullopt;
    if (type && !detail::is_watched(arguments...)) {
      const c10::impl::ExcludeDispatchKeyGuard no_autocast(BeforeAutocast::kKey);
      Routed<Result> routed = Ours(*type, arguments...);
      if (auto result = detail::count(std::move(routed), *scope, number_))
        return std::move(*result);
    }
    torch::jit::Stack stack = c10::impl::boxArgs<const Arguments&...>(arguments...);
    torchs_->callBoxed(torchs_->opHandle(), keys, &stack);
    return c10::impl::PopResult<Result>::call(stack);
  }

  static void install() {
    const c10::OperatorHandle op =
        c10::Dispatcher::singleton().findSchemaOrThrow(Op::name, Op::overload_name);
    // An op that autocast passes over, as it may in another release, has nothing to stand before.
    if (kIsBeforeAutocast<Place> && !op.hasKernelForDispatchKey(Place::kKey)) return;
    torchs_ = new c10::SafeKernelFunction(op.getComputedKernelForDispatchKey(Place::kKey));
    // torch warns of a replaced kernel, but this one still runs wherever it did.
    struct Silence : c10::WarningHandler {
      void process(const c10::Warning& /*warning*/) override {}
    } silence;
    const c10::WarningUtils::WarningHandlerGuard quiet(&silence);
    detail::register_kernel<Op>(Place::kKey, TORCH_FN(call));
  }

  static inline int number_ = 0;
  static inline const c10::SafeKernelFunction* torchs_ = nullptr;
};

}  // namespace stoker::ops
