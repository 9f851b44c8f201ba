#include "stoker/ops/matmul.h"

#include <ATen/ExpandUtils.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/baddbmm.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/mm.h>

#include <algorithm>

#include "stoker/kernels/gemm.h"
#include "stoker/ops/route.h"
#include "stoker/runtime/zero_rows.h"

namespace stoker::ops {
namespace {

/// The kernel reads rows or columns that are contiguous.
at::Tensor with_unit_stride(const at::Tensor& tensor) {
  return tensor.stride(-1) == 1 || tensor.stride(-2) == 1
             ? tensor
             : at::empty(tensor.sizes(), tensor.options()).copy_(tensor);
}

kernels::Operand operand_of(const at::Tensor& tensor, at::ScalarType type) {
  return {read_as(runtime::format_of(type), array_of(tensor)), tensor.stride(-2),
          tensor.stride(-1)};
}

bool matmul_agrees(Isa isa) {
  using runtime::sample;
  const at::Tensor bias = sample({70});
  const auto matches = [&](const at::Tensor& a, const at::Tensor& b) {
    const at::Tensor c = new_floats({13, 70});
    matmul_into(isa, c, a, b, 1, bias);
    return runtime::nearly_equal(c, (a.unsqueeze(2) * b).sum(1) + bias);
  };
  return matches(sample({13, 19}), sample({70, 19}, 1).t()) &&
         matches(sample({19, 13}).t(), sample({19, 70}, 1));
}

constinit const runtime::KernelChoice kMatmulChoice("matmul", &matmul_agrees, Isa::avx2);

bool low_precision_matmul_agrees(Isa isa) {
  return std::ranges::all_of(
      std::array{at::kBFloat16, at::kHalf, at::kFloat8_e4m3fn, at::kFloat8_e5m2},
      [&](at::ScalarType type) {
        const at::Tensor a = runtime::sample({13, 19}).to(type);
        const at::Tensor wide = runtime::sample({70, 19}, 1).t();
        const at::Tensor b = wide.to(type);
        const at::Tensor c = new_floats({13, 70});
        matmul_into(isa, c, a, is_half(type) ? wide : b);
        return runtime::nearly_equal(c, (widened(a).unsqueeze(2) * widened(b)).sum(1));
      });
}

constinit const runtime::KernelChoice kLowPrecisionChoice("low-precision matmul",
                                                          &low_precision_matmul_agrees);

/// beta * addend + alpha * a b, for tensors of `Dims` dimensions. The addend may be undefined.
template <int Dims>
Routed<at::Tensor> add_matmul(const at::Tensor& addend, const at::Tensor& a, const at::Tensor& b,
                              const at::Scalar& beta, const at::Scalar& alpha) {
  if (!b.defined() || !plain_and_alike(a, b, addend)) return kUnusualTensor;
  const bool is_16_bit = is_half(a);
  if (a.dim() != Dims || b.dim() != Dims || a.size(-1) != b.size(-2) || a.numel() == 0 ||
      b.numel() == 0 || (Dims == 3 && a.size(0) != b.size(0))) {
    return kUnusualShape;
  }
  if (is_16_bit && runtime::leaves_matmuls_to_torch(a.scalar_type())) {
    if (Dims == 3 || addend.defined()) return kNative;
    return ByTorch{runtime::torch_mm_without_zero_rows(runtime::fastest_isa(), a, b),
                   kNative.reason};
  }
  c10::DimVector shape(a.sizes());
  shape.back() = b.size(-1);
  if (addend.defined() && !at::is_expandable_to(addend.sizes(), shape)) return kUnusualShape;
  if (alpha.isComplex() || beta.isComplex() || alpha.equal(0)) return Declined{"an unusual factor"};
  if (!is_16_bit && (a.size(-2) == 1 || b.size(-1) == 1))
    return Declined{"a matrix-vector product"};
  const std::optional<Isa> isa = (is_16_bit ? kLowPrecisionChoice : kMatmulChoice).get();
  if (!isa) return kNoKernel;

  // As in BLAS, a beta of zero means that the addend is not read, even if it holds NaN.
  const at::Tensor bias = beta.equal(0) ? at::Tensor() : addend;
  if (!bias.defined() || (beta.equal(1) && bias.dim() == 1 && bias.numel() == shape.back())) {
    at::Tensor c = at::empty(shape, a.options());
    matmul_into(*isa, c, a, b, alpha.toFloat(), bias.defined() ? widened(bias).contiguous() : bias);
    return c;
  }
  const at::Tensor c = new_floats(shape).copy_(bias);
  if (!beta.equal(1)) c.mul_(beta);
  matmul_into(*isa, c, a, b, alpha.toFloat(), {}, /*accumulate=*/true);
  return c.to(a.scalar_type());
}

template <int Dims>
Routed<at::Tensor> plain_matmul(const at::Tensor& a, const at::Tensor& b) {
  return add_matmul<Dims>({}, a, b, 0, 1);
}

const Route<at::_ops::mm, &plain_matmul<2>> kMm;
const Route<at::_ops::bmm, &plain_matmul<3>> kBmm;
const Route<at::_ops::addmm, &add_matmul<2>> kAddmm;
const Route<at::_ops::baddbmm, &add_matmul<3>> kBaddbmm;

}  // namespace

std::optional<Isa> matmul_isa() { return kMatmulChoice.get(); }
std::optional<Isa> low_precision_matmul_isa() { return kLowPrecisionChoice.get(); }

void Matmul::run(Isa isa) const {
  // torch's matmul folds a batch into the rows or not, by whether the weight needs a gradient.
  // Both must round alike, and one matmul packs the weight only once.
  const bool batched = a.dim() == 3 && b.size(0) > 1 && b.stride(0) != 0;
  const bool folded = a.dim() == 3 && !batched;
  const at::Tensor left = with_unit_stride(folded ? a.flatten(0, 1) : a);
  const at::Tensor right = with_unit_stride(folded ? b[0] : b);
  runtime::run_without_zero_rows(isa, kernels::Gemm{.batch = batched ? a.size(0) : 1,
                                                    .rows = left.size(-2),
                                                    .columns = right.size(-1),
                                                    .depth = left.size(-1),
                                                    .a = operand_of(left, type),
                                                    .b = operand_of(right, type),
                                                    .a_batch_stride = batched ? left.stride(0) : 0,
                                                    .b_batch_stride = batched ? right.stride(0) : 0,
                                                    .c = mutable_array_of(c),
                                                    .alpha = alpha,
                                                    .bias = floats(bias),
                                                    .accumulate = accumulate,
                                                    .sums = mutable_floats(sums),
                                                    .sums_are_of_a = sums_are_of_a});
}

void matmul_into(Isa isa, const at::Tensor& c, const at::Tensor& a, const at::Tensor& b,
                 float alpha, const at::Tensor& bias, bool accumulate) {
  Matmul{c, a, b, a.scalar_type(), alpha, bias, accumulate}.run(isa);
}

}  // namespace stoker::ops
