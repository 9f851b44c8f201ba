#pragma once

// How an op on channels-last activations is given a better way than to run on their memory as it
// is.

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/FunctionRef.h>

#include <initializer_list>
#include <optional>
#include <string_view>

namespace stoker::ops {

/// Runs an op that is indifferent to layout, and disguises its results. If `keeps_recipes`,
/// unwritten arguments are passed on, and saved, as they are.
void run_on_stored(const c10::OperatorHandle& op, torch::jit::Stack* stack,
                   bool keeps_recipes = false);

/// Starts a stretch of channels-last activations: gives `convolve` a copy of the input in that
/// order, and disguises its result. Nothing if such a stretch is not to start here.
std::optional<at::Tensor> start_channels_last(
    const at::Tensor& input, const at::Tensor& weight,
    c10::function_ref<at::Tensor(const at::Tensor&)> convolve);

/// A checkpoint must be given the same tensors to save in both of its passes, even if one of them
/// is read in only one. So under any hook nothing is left unwritten, and torch's own nodes do the
/// saving.
bool hooks_take_saved_tensors();

/// Offers `attempt` the calls of some of ATen's ops that would go to `run_on_stored`, in a scope
/// with Stoker's kernels. It replaces the arguments with the results, or returns false and leaves
/// them. Unless `counted_as` is empty, the calls that it takes are reported under that name.
struct Shortcut {
  using Attempt = bool (*)(const c10::OperatorHandle& op, torch::jit::Stack* stack);

  Shortcut(std::initializer_list<std::string_view> ops, Attempt attempt,
           std::string_view counted_as = {}) noexcept;
};

inline c10::ArrayRef<c10::IValue> arguments_of(const c10::OperatorHandle& op,
                                               const torch::jit::Stack* stack) {
  return torch::jit::last(*stack, op.schema().arguments().size());
}

/// Replaces an op's arguments with its results. True, for a shortcut to return.
template <class... Results>
bool answer(const c10::OperatorHandle& op, torch::jit::Stack* stack, Results... results) {
  torch::jit::drop(*stack, op.schema().arguments().size());
  torch::jit::push(*stack, std::move(results)...);
  return true;
}

}  // namespace stoker::ops
