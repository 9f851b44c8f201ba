#pragma once

// What the files of routed ops share: the reasons for declining, and tests and makers of tensors.

#include <ATen/TensorIterator.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>

#include <array>
#include <optional>
#include <tuple>

#include "stoker/core/tensors.h"
#include "stoker/dispatch/route.h"
#include "stoker/kernels/job.h"
#include "stoker/runtime/arrays.h"
#include "stoker/runtime/kernel_choice.h"

namespace stoker::ops {

using runtime::array_of;
using runtime::mutable_array_of;

using dispatch::BeforeAutocast, dispatch::BeforeAutogradInFp8;
using dispatch::ByTorch, dispatch::Declined, dispatch::kNothingToDo, dispatch::Routed;
using dispatch::FrontRoute, dispatch::On, dispatch::RawRoute, dispatch::Route,
    dispatch::WritingRoute;

inline constexpr Declined kNotPlainFloat{"not a plain fp32 CPU tensor"};
inline constexpr Declined kUnusualTensor{"not plain CPU tensors of fp32, bf16 or fp16 alike"};
inline constexpr Declined kNative{"the CPU has instructions for the type"};
inline constexpr Declined kUnusualShape{"an empty or unusual shape"};
inline constexpr Declined kNoKernel{"no faster kernel for this CPU"};

using Optional = std::optional<at::Tensor>;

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

/// The reverse, since an autograd function takes no undefined tensor for an input.
inline Optional if_defined(const at::Tensor& tensor) {
  return tensor.defined() ? Optional(tensor) : std::nullopt;
}

inline at::Tensor in_type(at::ScalarType type, const at::Tensor& tensor) {
  return tensor.defined() && tensor.scalar_type() != type ? tensor.to(type) : tensor;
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

}  // namespace stoker::ops
