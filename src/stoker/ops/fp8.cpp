#include "stoker/ops/fp8.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/empty_like.h>

#include <cmath>

#include "stoker/kernels/fp8.h"
#include "stoker/runtime/arrays.h"
#include "stoker/runtime/kernel_choice.h"

namespace stoker::ops {
namespace {

Scaled scaled_by_kernel(Isa isa, const at::Tensor& tensor, at::ScalarType type) {
  const at::Tensor input = tensor.is_non_overlapping_and_dense() ? tensor : tensor.contiguous();
  Scaled result{at::empty_like(input, type)};
  kernels::run(isa, kernels::QuantiseToFp8{input.numel(), runtime::array_of(input),
                                           runtime::mutable_array_of(result.values), &result.unit});
  return result;
}

Scaled by_torch(const at::Tensor& tensor, at::ScalarType type) {
  const auto top = tensor.abs().max().item<float>();
  const float scale = kernels::fp8_scale(runtime::format_of(type), top);
  return {(tensor.to(at::kFloat) * scale).to(type), std::isfinite(top) ? 1 / scale : NAN};
}

bool fp8_agrees(Isa isa) {
  const at::Tensor values = runtime::sample({37}).pow(9);
  const auto matches = [&](at::ScalarType type) {
    const Scaled ours = scaled_by_kernel(isa, values, type);
    const Scaled torchs = by_torch(values, type);
    return ours.unit == torchs.unit &&
           ours.values.view(at::kByte).equal(torchs.values.view(at::kByte));
  };
  return matches(at::kFloat8_e4m3fn) && matches(at::kFloat8_e5m2);
}

constinit const runtime::KernelChoice kFp8Choice("FP8", &fp8_agrees);

}  // namespace

Scaled quantise_to_fp8(const at::Tensor& tensor, at::ScalarType type) {
  const std::optional<Isa> isa = kFp8Choice.get();
  return isa ? scaled_by_kernel(*isa, tensor, type) : by_torch(tensor, type);
}

}  // namespace stoker::ops
