#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <utility>

namespace stoker {

/// The key of dispatch/intercept.h. torch reserves this key and does not use it.
inline constexpr c10::DispatchKey kInterceptKey = c10::DispatchKey::DeferredInit;

/// An ordinary strided CPU tensor, whose memory means what its strides say: no subclass with a
/// dispatch of its own, no functorch wrapper, no lazy negation.
inline bool is_plain_cpu(const at::Tensor& tensor) {
  constexpr c10::DispatchKeySet kPlain({c10::DispatchKey::CPU, c10::DispatchKey::AutogradCPU,
                                        c10::DispatchKey::AutocastCPU,
                                        c10::DispatchKey::ADInplaceOrView, kInterceptKey});
  return tensor.defined() && tensor.is_cpu() && kPlain.isSupersetOf(tensor.key_set());
}

inline bool is_plain_float(const at::Tensor& tensor) {
  return is_plain_cpu(tensor) && tensor.scalar_type() == at::kFloat;
}

inline bool is_half(at::ScalarType type) { return type == at::kBFloat16 || type == at::kHalf; }
inline bool is_half(const at::Tensor& tensor) { return is_half(tensor.scalar_type()); }

inline bool is_fp8(at::ScalarType type) {
  return type == at::kFloat8_e4m3fn || type == at::kFloat8_e5m2;
}

inline bool is_plain_float_or_half(const at::Tensor& tensor) {
  return is_plain_cpu(tensor) && (tensor.scalar_type() == at::kFloat || is_half(tensor));
}

/// The tensor in fp32, or as it is if it is undefined or at least that wide.
inline at::Tensor widened(const at::Tensor& tensor) {
  return tensor.defined() && tensor.element_size() < 4 && tensor.is_floating_point()
             ? tensor.to(at::kFloat)
             : tensor;
}

/// Whether two tensors of one shape keep their elements in the same order. The stride of a
/// dimension of size 1 says nothing.
inline bool same_layout(const at::Tensor& a, const at::Tensor& b) {
  for (int64_t dim = 0; dim < a.dim(); ++dim) {
    if (a.size(dim) > 1 && a.stride(dim) != b.stride(dim)) return false;
  }
  return true;
}

/// Bytes that are equal for two tensors if, and only if, they are one view of the same memory.
std::string identity_of(const at::Tensor& tensor);

/// Null for an undefined tensor, which is how kernels are told that an operand is absent.
inline const float* floats(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.const_data_ptr<float>() : nullptr;
}

inline float* mutable_floats(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.mutable_data_ptr<float>() : nullptr;
}

}  // namespace stoker
