#pragma once

// How an op of torch's is sent to one of Stoker's kernels. An op's file defines a function with the
// op's arguments that returns its result or declines, and a Route constant that names the two.

#include <ATen/core/boxing/impl/boxing.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <variant>

#include "stoker/dispatch/modes.h"
#include "stoker/dispatch/route_registry.h"
#include "stoker/dispatch/scope.h"

namespace stoker::dispatch {

/// Leaves a call to torch. Invalid arguments are declined too, so that torch words the error.
struct Declined {
  const char* reason;  ///< For the report; null if there was nothing to speed up.
};

inline constexpr Declined kNothingToDo{nullptr};

/// A result that torch's own op gave, on arguments that were rearranged for it.
template <class Result>
struct ByTorch {
  Result result;
  const char* reason;
};

template <class Result>
ByTorch(Result, const char*) -> ByTorch<Result>;

template <class Result>
using Routed = std::variant<Declined, Result, ByTorch<Result>>;

inline constexpr c10::DispatchKeySet kBackends(c10::DispatchKeySet::FULL_AFTER,
                                               c10::DispatchKey::BackendSelect);

namespace detail {

inline bool is_dual(const at::Tensor& tensor) { return has_tangent(tensor); }
inline bool is_dual(const std::optional<at::Tensor>& tensor) { return tensor && is_dual(*tensor); }
bool is_dual(const auto& /*not_a_tensor*/) { return false; }

/// Whether something wants to see torch's own ops: a tracer, a mode, functorch or forward-mode AD.
bool must_leave_to_torch(const auto&... arguments) {
  return is_under_mode() || (is_dual(arguments) || ...);
}

/// Notes a call in the scope's tally. Returns its result, unless it was declined.
template <class Result>
std::optional<Result> count(Routed<Result> routed, const ScopeSettings& scope, int route) {
  if (auto* result = std::get_if<Result>(&routed)) {
    if (scope.tally) scope.tally->count_taken(route);
    return std::move(*result);
  }
  auto* by_torch = std::get_if<ByTorch<Result>>(&routed);
  const char* reason = by_torch ? by_torch->reason : std::get<Declined>(routed).reason;
  if (scope.tally && reason) scope.tally->count_declined(route, reason);
  if (!by_torch) return std::nullopt;
  return std::move(by_torch->result);
}

template <class Kernel>
void register_kernel(const std::string& op, c10::DispatchKey key, Kernel kernel) {
  // Never destroyed: that would unregister the kernel while other threads may still call it.
  static auto& library =
      *new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  library.impl(op.c_str(), torch::dispatch(key, std::move(kernel)));
}

template <class Op, class Kernel>
void register_kernel(c10::DispatchKey key, Kernel kernel) {
  const std::string overload = Op::overload_name;
  register_kernel(Op::name + (overload.empty() ? "" : "." + overload), key, std::move(kernel));
}

inline bool with_kernels(const ScopeSettings& scope) { return scope.kernels; }

}  // namespace detail

/// torch warns of a kernel that is replaced, but Stoker still calls it wherever it ran.
class ReplacingKernelsGuard : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}

  c10::WarningUtils::WarningHandlerGuard guard_{this};
};

/// Whose tensors a composite op is taken for.
enum class On : std::uint8_t { cpu, gpus, cpu_and_gpus };

/// The second is that of torch's spare device type, which may stand in for a GPU.
inline constexpr std::array kGpuAutogradKeys{c10::DispatchKey::AutogradCUDA,
                                             c10::DispatchKey::AutogradPrivateUse1};

using Applies = bool (*)(const ScopeSettings&);

/// Sends `Op` (from at::_ops) to `Ours` in the scopes where `When` holds.
///
/// With no `Composite`, the op is a leaf. It is taken below autograd, so torch's derivative
/// formulas stay in charge. Otherwise it is an op that torch builds from others, by the function
/// `Composite`. It is then taken in place of autograd, and `Ours` must record its own backward.
/// Under a tracer or a mode such an op goes to torch.
template <class Op, auto Ours, auto Composite = nullptr, Applies When = detail::with_kernels,
          class Schema = typename Op::schema>
class Route;

template <class Op, auto Ours, auto Composite, Applies When, class Result, class... Arguments>
class Route<Op, Ours, Composite, When, Result(Arguments...)> {
 public:
  explicit Route(On devices = On::cpu) noexcept {
    devices_ = devices;
    number_ = add_route(Op::name, &install);
  }

 private:
  static constexpr bool kIsLeaf = std::is_null_pointer_v<decltype(Composite)>;

  static Routed<Result> attempt(const Arguments&... arguments) {
    // Modes and other tracers have seen a leaf op by now, but jit.trace looks inside some.
    if (!(kIsLeaf ? is_jit_tracing() : detail::must_leave_to_torch(arguments...))) {
      return Ours(arguments...);
    }
    return Declined{"under a tracer, a transform or forward-mode AD"};
  }

  // NOLINTNEXTLINE(performance-unnecessary-value-param): the dispatcher fixes the signature.
  static Result call([[maybe_unused]] c10::DispatchKeySet keys, Arguments... arguments) {
    if (const ScopeSettings* scope = current_scope(); scope && When(*scope)) {
      if (auto result = detail::count(attempt(arguments...), *scope, number_))
        return std::move(*result);
    }
    if constexpr (kIsLeaf) {
      return Op::redispatch(keys & kBackends, arguments...);
    } else {
      return Composite(arguments...);
    }
  }

  static void install() {
    using Key = c10::DispatchKey;
    const auto register_at = [](Key key) { detail::register_kernel<Op>(key, TORCH_FN(call)); };
    if (devices_ != On::gpus) register_at(kIsLeaf ? Key::BackendSelect : Key::AutogradCPU);
    if (devices_ != On::cpu) std::ranges::for_each(kGpuAutogradKeys, register_at);
  }

  static inline On devices_ = On::cpu;
  static inline int number_ = 0;
};

/// A `Composite` for an op that also has a form in Python. A route at AutogradCPU hides that, so it
/// is reached by another autograd key, where torch's own op is otherwise found.
template <class Op>
inline constexpr auto kTorchsOwn = [](const auto&... arguments) {
  constexpr c10::DispatchKeySet kPython(c10::DispatchKey::PythonDispatcher);
  const c10::DispatchKeySet python = c10::impl::tls_local_dispatch_key_set().included_ & kPython;
  return Op::redispatch(python.add(c10::DispatchKey::AutogradOther), arguments...);
};

/// A Route for a leaf op that writes to an argument and returns it: an in-place or an `out=` form.
/// `Ours` returns a Routed<at::Tensor>, and has written to that argument unless it declines.
template <class Op, auto Ours, class Schema = typename Op::schema>
class WritingRoute;

template <class Op, auto Ours, class... Arguments>
class WritingRoute<Op, Ours, at::Tensor&(Arguments...)> {
 public:
  WritingRoute() noexcept { number_ = add_route(Op::name, &install); }

 private:
  static at::Tensor& call(c10::DispatchKeySet keys, Arguments... arguments) {
    const ScopeSettings* scope = current_scope();
    if (scope && scope->kernels && !is_jit_tracing() &&
        detail::count(Ours(arguments...), *scope, number_)) {
      return std::get<at::Tensor&>(std::tie(arguments...));
    }
    return Op::redispatch(keys & kBackends, arguments...);
  }

  static void install() {
    detail::register_kernel<Op>(c10::DispatchKey::BackendSelect, TORCH_FN(call));
  }

  static inline int number_ = 0;
};

/// Sends every call of a leaf op to `Ours(keys, arguments...)`, in a scope or not, and counts none.
/// `Ours` hands a call on with `Op::redispatch(keys & kBackends, arguments...)`.
template <class Op, auto Ours>
struct RawRoute {
  RawRoute() noexcept {
    add_route(Op::name,
              [] { detail::register_kernel<Op>(c10::DispatchKey::BackendSelect, TORCH_FN(Ours)); });
  }
};

/// Before torch's autocast casts the arguments, for kernels that convert as they read. `Ours` gets
/// autocast's type, and runs with it off.
struct BeforeAutocast {
  static constexpr c10::DispatchKey kKey = c10::DispatchKey::AutocastCPU;

  static std::optional<at::ScalarType> type_in(const ScopeSettings& scope) {
    return scope.kernels ? autocast_type(at::kCPU) : std::nullopt;
  }
};

/// Before torch's autograd, in a scope with FP8. `Ours` gets the FP8 type.
struct BeforeAutogradInFp8 {
  static constexpr c10::DispatchKey kKey = c10::DispatchKey::AutogradCPU;

  static std::optional<at::ScalarType> type_in(const ScopeSettings& scope) { return scope.fp8; }
};

template <class Place>
inline constexpr bool kIsBeforeAutocast =
    Place::kKey == c10::DispatchKey::AutocastCPU || Place::kKey == c10::DispatchKey::AutocastCUDA ||
    Place::kKey == c10::DispatchKey::AutocastPrivateUse1;

/// Stands in front of torch's own kernel at a `Place`, and calls it for whatever is declined. Sends
/// `Op` to `Ours(type, arguments...)`, which must record its own backward.
/// `First(arguments...)`, if there is one, may take a call before that, in any scope.
template <class Op, class Place, auto Ours, auto First = nullptr,
          class Schema = typename Op::schema>
class FrontRoute;

template <class Op, class Place, auto Ours, auto First, class Result, class... Arguments>
class FrontRoute<Op, Place, Ours, First, Result(Arguments...)> {
 public:
  FrontRoute() noexcept { number_ = add_route(Op::name, &install); }

 private:
  // NOLINTNEXTLINE(performance-unnecessary-value-param): the dispatcher fixes the signature.
  static Result call(c10::DispatchKeySet keys, Arguments... arguments) {
    const ScopeSettings* scope = current_scope();
    if constexpr (!std::is_null_pointer_v<decltype(First)>) {
      if (scope && !detail::must_leave_to_torch(arguments...)) {
        if (auto result = detail::count(First(arguments...), *scope, number_))
          return std::move(*result);
      }
    }
    const std::optional<at::ScalarType> type = scope ? Place::type_in(*scope) : std::nullopt;
    if (type && !detail::must_leave_to_torch(arguments...)) {
      const NoAutocastGuard no_autocast(BeforeAutocast::kKey);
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
    const ReplacingKernelsGuard quiet;
    detail::register_kernel<Op>(Place::kKey, TORCH_FN(call));
  }

  static inline int number_ = 0;
  static inline const c10::SafeKernelFunction* torchs_ = nullptr;
};

}  // namespace stoker::dispatch
