#include "stoker/ops/matmul.h"

#include <ATen/ExpandUtils.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/baddbmm.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/mm.h>

#include "stoker/kernels/gemm.h"
#include "stoker/ops/route.h"

namespace stoker::ops {
namespace {

/// The kernel reads rows or columns that are contiguous.
at::Tensor with_unit_stride(const at::Tensor& tensor) {
  return tensor.stride(-1) == 1 || tensor.stride(-2) == 1
             ? tensor
             : new_floats(tensor.sizes()).copy_(tensor);
}

kernels::Matrix matrix_of(const at::Tensor& tensor) {
  return {floats(tensor), tensor.stride(-2), tensor.stride(-1)};
}

bool agrees(Isa isa) {
  using runtime::sample;
  const at::Tensor bias = sample({70});
  const auto matches = [&](const at::Tensor& a, const at::Tensor& b) {
    const at::Tensor c = new_floats({13, 70});
    multiply_into(isa, c, a, b, 1, bias);
    return runtime::nearly_equal(c, (a.unsqueeze(2) * b).sum(1) + bias);
  };
  return matches(sample({13, 19}), sample({70, 19}, 1).t()) &&
         matches(sample({19, 13}).t(), sample({19, 70}, 1));
}

constinit const runtime::KernelChoice kChoice("matrix product", &agrees, Isa::avx2);

/// beta * addend + alpha * a b, for tensors of `Dims` dimensions. The addend may be undefined.
template <int Dims>
Routed<at::Tensor> product(const at::Tensor& addend, const at::Tensor& a, const at::Tensor& b,
                           const at::Scalar& beta, const at::Scalar& alpha) {
  if (!plain_floats(a, b) || (addend.defined() && !is_plain_float(addend))) return kNotPlainFloat;
  if (a.dim() != Dims || b.dim() != Dims || a.size(-1) != b.size(-2) || a.numel() == 0 ||
      b.numel() == 0 || (Dims == 3 && a.size(0) != b.size(0))) {
    return kUnusualShape;
  }
  c10::DimVector shape(a.sizes());
  shape.back() = b.size(-1);
  if (addend.defined() && !at::is_expandable_to(addend.sizes(), shape)) return kUnusualShape;
  if (alpha.isComplex() || beta.isComplex() || alpha.equal(0)) return Declined{"an unusual factor"};
  if (a.size(-2) == 1 || b.size(-1) == 1) return Declined{"a matrix-vector product"};
  const std::optional<Isa> isa = kChoice.get();
  if (!isa) return kNoKernel;

  at::Tensor c = new_floats(shape);
  // As in BLAS, a beta of zero means that the addend is not read, even if it holds NaN.
  if (!addend.defined() || beta.equal(0)) {
    multiply_into(*isa, c, a, b, alpha.toFloat());
  } else if (beta.equal(1) && addend.dim() == 1 && is_absent_or_vector(addend, shape.back())) {
    multiply_into(*isa, c, a, b, alpha.toFloat(), addend);
  } else {
    c.copy_(addend);
    if (!beta.equal(1)) c.mul_(beta);
    multiply_into(*isa, c, a, b, alpha.toFloat(), {}, /*accumulate=*/true);
  }
  return c;
}

template <int Dims>
Routed<at::Tensor> plain_product(const at::Tensor& a, const at::Tensor& b) {
  return product<Dims>({}, a, b, 0, 1);
}

const Route<at::_ops::mm, &plain_product<2>> kMm;
const Route<at::_ops::bmm, &plain_product<3>> kBmm;
const Route<at::_ops::addmm, &product<2>> kAddmm;
const Route<at::_ops::baddbmm, &product<3>> kBaddbmm;

}  // namespace

std::optional<Isa> product_isa() { return kChoice.get(); }

void multiply_into(Isa isa, const at::Tensor& c, const at::Tensor& a, const at::Tensor& b,
                   float alpha, const at::Tensor& bias, bool accumulate) {
  const at::Tensor left = with_unit_stride(a);
  const at::Tensor right = with_unit_stride(b);
  const bool batched = a.dim() == 3;
  kernels::run(isa, kernels::Gemm{.batch = batched ? a.size(0) : 1,
                                  .rows = a.size(-2),
                                  .columns = b.size(-1),
                                  .depth = a.size(-1),
                                  .a = matrix_of(left),
                                  .b = matrix_of(right),
                                  .a_batch_stride = batched ? left.stride(0) : 0,
                                  .b_batch_stride = batched ? right.stride(0) : 0,
                                  .c = mutable_floats(c),
                                  .alpha = alpha,
                                  .bias = floats(bias),
                                  .accumulate = accumulate});
}

}  // namespace stoker::ops
