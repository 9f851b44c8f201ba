#include "stoker/ops/layout.h"

#include <ATen/ops/empty.h>

#include "stoker/core/tensors.h"
#include "stoker/dispatch/scope.h"
#include "stoker/kernels/matrix.h"
#include "stoker/runtime/arrays.h"
#include "stoker/runtime/kernel_choice.h"

namespace stoker::ops {
namespace {

at::Tensor transposed(Isa isa, const at::Tensor& tensor, at::MemoryFormat format) {
  at::Tensor result = at::empty(tensor.sizes(), tensor.scalar_type(), format);
  const int64_t channels = tensor.size(1);
  const int64_t pixels = tensor.size(2) * tensor.size(3);
  const bool to_last = format == kChannelsLast;
  kernels::run(isa, kernels::Transpose{tensor.size(0), to_last ? channels : pixels,
                                       to_last ? pixels : channels, runtime::array_of(tensor),
                                       runtime::mutable_array_of(result)});
  return result;
}

bool transpose_agrees(Isa isa) {
  const at::Tensor images = runtime::sample({2, 19, 5, 7});
  const at::Tensor half = images.to(at::kBFloat16);
  return transposed(isa, images, kChannelsLast).equal(images) &&
         transposed(isa, half, kChannelsLast).equal(half);
}

constinit const runtime::KernelChoice kTransposeChoice("transpose", &transpose_agrees, Isa::avx2);

}  // namespace

at::Tensor in_format(const at::Tensor& tensor, at::MemoryFormat format) {
  const auto other = format == kChannelsLast ? at::MemoryFormat::Contiguous : kChannelsLast;
  const dispatch::ScopeSettings* scope = dispatch::current_scope();
  if (scope && scope->kernels && is_plain_float_or_half(tensor) && !tensor.is_contiguous(format) &&
      tensor.is_contiguous(other)) {
    if (const std::optional<Isa> isa = kTransposeChoice.get())
      return transposed(*isa, tensor, format);
  }
  return tensor.contiguous(format);
}

at::Tensor with_strides_of(at::MemoryFormat format, at::Tensor result) {
  if (result.defined()) result.unsafeGetTensorImpl()->empty_tensor_restride(format);
  return result;
}

}  // namespace stoker::ops
