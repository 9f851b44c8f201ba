#pragma once

// What CUDA's ops do that the CPU's, which run in their place, do not.

#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <string_view>

/// While a CUDA graph is captured, the host may not wait.
inline std::atomic<bool> is_capturing = false;

/// Whether the host must wait, to learn how large the result is or what it is.
inline bool has_size_from_values(const c10::OperatorHandle& op, const torch::jit::Stack& stack) {
  constexpr auto kOps = std::to_array<std::string_view>(
      {"aten::_unique2", "aten::bincount", "aten::equal", "aten::masked_select", "aten::nonzero",
       "aten::unique_consecutive", "aten::unique_dim"});
  const std::string& name = op.schema().name();
  if (name != "aten::index") return std::ranges::count(kOps, name) > 0;
  const auto is_mask = [](const c10::IValue& index) {
    return index.isTensor() && index.toTensor().defined() &&
           index.toTensor().scalar_type() == at::kBool;
  };
  return std::ranges::any_of(torch::jit::last(stack, op.schema().arguments().size())[1].toListRef(),
                             is_mask);
}

/// Throws for one of the ops that the CPU has in bf16, and CUDA lacks.
inline void check_has_kernel(const c10::OperatorHandle& op, const torch::jit::Stack& stack) {
  const std::string& name = op.schema().name();
  if (name != "aten::angle" && name != "aten::histc" && name != "aten::igamma") return;
  const at::Tensor& input = torch::jit::last(stack, op.schema().arguments().size())[0].toTensor();
  TORCH_CHECK_NOT_IMPLEMENTED(input.scalar_type() != at::kBFloat16, name,
                              " not implemented for 'BFloat16'");
}
