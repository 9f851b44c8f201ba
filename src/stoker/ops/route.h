#pragma once

// How an op of torch's is sent to one of Stoker's kernels. An op's file defines a function with the
// op's arguments that returns its result or declines, and a Route constant that names the two.

#include <ATen/TensorIterator.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/library.h>

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <tuple>
#include <variant>

#include "stoker/core/tensors.h"
#include "stoker/dispatch/routes.h"
#include "stoker/dispatch/scope.h"
#include "stoker/dispatch/watchers.h"
#include "stoker/kernels/job.h"
#include "stoker/runtime/arrays.h"
#include "stoker/runtime/kernel_choice.h"

namespace stoker::ops {

using runtime::array_of;
using runtime::mutable_array_of;

/// Leaves a call to torch. Invalid arguments are declined too, so that torch words the error.
struct Declined {
  const char* reason;  ///< For the report; null if there was nothing to speed up.
};

inline constexpr Declined kNothingToDo{nullptr};
inline constexpr Declined kNotPlainFloat{"not a plain fp32 CPU tensor"};
inline constexpr Declined kUnusualTensor{"not plain CPU tensors of fp32, bf16 or fp16 alike"};
inline constexpr Declined kNative{"the CPU has instructions for the type"};
inline constexpr Declined kUnusualShape{"an empty or unusual shape"};
inline constexpr Declined kNoKernel{"no faster kernel for this CPU"};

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

/// What norms and convolutions return, and which of those their backward is asked for.
using Three = std::tuple<at::Tensor, at::Tensor, at::Tensor>;
inline constexpr std::array<bool, 3> kAllWanted{true, true, true};

inline bool nearly_equal(const Three& ours, const Three& torchs) {
  return runtime::nearly_equal(std::get<0>(ours), std::get<0>(torchs)) &&
         runtime::nearly_equal(std::get<1>(ours), std::get<1>(torchs)) &&
         runtime::nearly_equal(std::get<2>(ours), std::get<2>(torchs));
}

inline bool plain_floats(const auto&... tensors) { return (is_plain_float(tensors) && ...); }

/// Whether the tensors are plain, and all fp32, all bf16 or all fp16. The others may be undefined.
inline bool plain_and_alike(const at::Tensor& first, const auto&... others) {
  return is_plain_float_or_half(first) &&
         ((!others.defined() || (is_plain_cpu(others) && others.dtype() == first.dtype())) && ...);
}

/// torch passes an absent operand either as nothing or as an undefined tensor.
inline at::Tensor or_undefined(const std::optional<at::Tensor>& tensor) {
  return tensor.value_or(at::Tensor());
}

/// Whether an optional operand is absent or is `size` contiguous floats.
inline bool is_absent_or_vector(const at::Tensor& tensor, int64_t size) {
  return !tensor.defined() ||
         (is_plain_float(tensor) && tensor.numel() == size && tensor.is_contiguous());
}

inline at::Tensor new_floats(at::IntArrayRef shape,
                             at::MemoryFormat format = at::MemoryFormat::Contiguous) {
  return at::empty(shape, at::kFloat, format);
}

/// New memory with the strides that torch gives a pointwise op's result, on which a later `view`
/// may rely. The operands are of one shape and type.
at::Tensor new_pointwise_result(const auto&... operands) {
  const at::Tensor unmade;
  at::TensorIteratorConfig config;
  config.add_output(unmade);
  (config.add_const_input(operands), ...);
  return config.build().output();
}

/// New memory with the shape and strides of a dense tensor.
inline at::Tensor new_like(const at::Tensor& tensor) {
  return tensor.new_empty_strided(tensor.sizes(), tensor.strides());
}

/// The values of `tensor` with the strides of the dense tensor `model`.
inline at::Tensor laid_out_like(const at::Tensor& tensor, const at::Tensor& model) {
  return same_layout(tensor, model) ? tensor : new_like(model).copy_(tensor);
}

namespace detail {

inline constexpr c10::DispatchKeySet kBackends(c10::DispatchKeySet::FULL_AFTER,
                                               c10::DispatchKey::BackendSelect);

inline bool has_tangent(const at::Tensor& tensor) {
  return tensor.defined() && tensor._fw_grad(/*level=*/0).defined();
}
inline bool has_tangent(const std::optional<at::Tensor>& tensor) {
  return tensor && has_tangent(*tensor);
}
bool has_tangent(const auto& /*not_a_tensor*/) { return false; }

/// Whether something wants to see torch's own ops: a tracer, a mode, functorch or forward-mode AD.
bool is_watched(const auto&... arguments) {
  return dispatch::is_watched() || (has_tangent(arguments) || ...);
}

/// Notes a call in the scope's tally. Returns its result, unless it was declined.
template <class Result>
std::optional<Result> count(Routed<Result> routed, const dispatch::ScopeSettings& scope,
                            int route) {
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

template <class Op, class Kernel>
void register_kernel(c10::DispatchKey key, Kernel kernel) {
  const std::string overload = Op::overload_name;
  const std::string name = Op::name + (overload.empty() ? "" : "." + overload);
  // Never destroyed: that would unregister the kernel while other threads may still call it.
  static auto& library =
      *new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  library.impl(name.c_str(), torch::dispatch(key, std::move(kernel)));
}

inline bool with_kernels(const dispatch::ScopeSettings& scope) { return scope.kernels; }

}  // namespace detail

/// Whose tensors a composite op is taken for.
enum class On : std::uint8_t { cpu, gpus, cpu_and_gpus };

/// The second is that of torch's spare device type, which may stand in for a GPU.
inline constexpr std::array kGpuAutogradKeys{c10::DispatchKey::AutogradCUDA,
                                             c10::DispatchKey::AutogradPrivateUse1};

using Applies = bool (*)(const dispatch::ScopeSettings&);

inline bool changes_dropout(const dispatch::ScopeSettings& scope) {
  return scope.kernels || scope.without_dropout;
}

/// Sends `Op` (from at::_ops) to `Ours` in the scopes where `When` holds.
///
/// With no `Composite`, the op is a leaf. It is taken below autograd, so torch's derivative
/// formulas stay in charge. Otherwise it is an op that torch builds from others, by the function
/// `Composite`. It is then taken in place of autograd, and `Ours` must record its own backward.
/// A watched call of such an op goes to torch, after `IfWatched` has seen its arguments.
template <class Op, auto Ours, auto Composite = nullptr, Applies When = detail::with_kernels,
          auto IfWatched = nullptr, class Schema = typename Op::schema>
class Route;

template <class Op, auto Ours, auto Composite, Applies When, auto IfWatched, class Result,
          class... Arguments>
class Route<Op, Ours, Composite, When, IfWatched, Result(Arguments...)> {
 public:
  explicit Route(On devices = On::cpu) noexcept {
    devices_ = devices;
    number_ = dispatch::add_route(Op::name, &install);
  }

 private:
  static constexpr bool kIsLeaf = std::is_null_pointer_v<decltype(Composite)>;

  static Routed<Result> attempt(const Arguments&... arguments) {
    // Other watchers have seen a leaf op by now, but jit.trace looks inside some.
    if (!(kIsLeaf ? dispatch::is_jit_tracing() : detail::is_watched(arguments...))) {
      return Ours(arguments...);
    }
    if constexpr (!std::is_null_pointer_v<decltype(IfWatched)>) IfWatched(arguments...);
    return Declined{"under a tracer, a transform or forward-mode AD"};
  }

  // NOLINTNEXTLINE(performance-unnecessary-value-param): the dispatcher fixes the signature.
  static Result call([[maybe_unused]] c10::DispatchKeySet keys, Arguments... arguments) {
    if (const dispatch::ScopeSettings* scope = dispatch::current_scope(); scope && When(*scope)) {
      if (auto result = detail::count(attempt(arguments...), *scope, number_))
        return std::move(*result);
    }
    if constexpr (kIsLeaf) {
      return Op::redispatch(keys & detail::kBackends, arguments...);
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

}  // namespace stoker::ops
