#include "stoker/ops/matmul.h"

#include <ATen/ExpandUtils.h>
#include <ATen/TensorOperators.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/addbmm.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/addmv.h>
#include <ATen/ops/baddbmm.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/dot.h>
#include <ATen/ops/mm.h>

#include <algorithm>

#include "stoker/dispatch/autocast.h"
#include "stoker/kernels/gemm.h"
#include "stoker/ops/route.h"
#include "stoker/runtime/kernel_choice.h"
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

// The rarer forms of a 16-bit matmul, spelt as the usual ones so that they run on the same tiles.
// torch would give them to oneDNN, which keeps memory for each shape, or else to a slow loop.
// A mixture of experts calls `mm` with `out=`, on other numbers of rows in each step.

bool are_16_bit_operands(const at::Tensor& a, const auto&... others) {
  return is_half(a) && (others.defined() && ...) && plain_and_alike(a, others...) &&
         !runtime::leaves_matmuls_to_torch(a.scalar_type());
}

/// torch's own loops over a vector are fast, and it leaves them only for the CPU's bf16.
bool would_reach_onednn(const at::Tensor& a) {
  return a.scalar_type() == at::kBFloat16 && has_bf16(runtime::tile_isa());
}

/// The report counts the op that `multiply` calls.
Routed<at::Tensor> redirected(const auto& multiply) {
  const dispatch::NoAutocastGuard no_autocast(c10::DispatchKey::AutocastCPU);
  return ByTorch<at::Tensor>{multiply(), nullptr};
}

template <class Op>
Routed<at::Tensor> usual_form(const at::Tensor& a, const at::Tensor& b) {
  if (!are_16_bit_operands(a, b)) return kNothingToDo;
  return redirected([&] { return Op::call(a, b); });
}

template <class Op>
Routed<at::Tensor> usual_sum(const at::Tensor& addend, const at::Tensor& a, const at::Tensor& b,
                             const at::Scalar& beta, const at::Scalar& alpha) {
  if (!are_16_bit_operands(a, b, addend)) return kNothingToDo;
  return redirected([&] { return Op::call(addend, a, b, beta, alpha); });
}

Routed<at::Tensor> addmv_as_addmm(const at::Tensor& addend, const at::Tensor& matrix,
                                  const at::Tensor& vector, const at::Scalar& beta,
                                  const at::Scalar& alpha) {
  if (!are_16_bit_operands(matrix, vector, addend) || !would_reach_onednn(matrix) ||
      matrix.dim() != 2 || vector.sizes() != matrix.sizes().slice(1) ||
      !at::is_expandable_to(addend.sizes(), {matrix.size(0)})) {
    return kNothingToDo;
  }
  return redirected(
      [&] { return at::addmm(addend, vector.unsqueeze(0), matrix.t(), beta, alpha).view(-1); });
}

/// The sum over the batch is a longer sum over the depth.
Routed<at::Tensor> addbmm_as_addmm(const at::Tensor& addend, const at::Tensor& a,
                                   const at::Tensor& b, const at::Scalar& beta,
                                   const at::Scalar& alpha) {
  if (!are_16_bit_operands(a, b, addend) || a.dim() != 3 || b.dim() != 3 ||
      a.size(0) != b.size(0) || a.size(2) != b.size(1)) {
    return kNothingToDo;
  }
  return redirected([&] {
    return at::addmm(addend, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta, alpha);
  });
}

Routed<at::Tensor> dot_in_fp32(const at::Tensor& a, const at::Tensor& b) {
  if (!are_16_bit_operands(a, b) || !would_reach_onednn(a)) return kNothingToDo;
  return redirected([&] { return at::dot(widened(a), widened(b)).to(a.scalar_type()); });
}

template <auto Form>
Routed<at::Tensor> in_place(at::Tensor& addend, const at::Tensor& a, const at::Tensor& b,
                            const at::Scalar& beta, const at::Scalar& alpha) {
  Routed<at::Tensor> routed = Form(addend, a, b, beta, alpha);
  const auto* made = std::get_if<ByTorch<at::Tensor>>(&routed);
  if (!made || made->result.sizes() != addend.sizes()) return kNothingToDo;
  addend.copy_(made->result);
  return routed;
}

Routed<at::Tensor> written_out(Routed<at::Tensor> routed, at::Tensor& out) {
  const auto* made = std::get_if<ByTorch<at::Tensor>>(&routed);
  if (!made || !plain_and_alike(made->result, out)) return kNothingToDo;
  at::native::resize_output(out, made->result.sizes());
  out.copy_(made->result);
  return routed;
}

template <class Op>
Routed<at::Tensor> matmul_out(const at::Tensor& a, const at::Tensor& b, at::Tensor& out) {
  return written_out(usual_form<Op>(a, b), out);
}

template <auto Form>
Routed<at::Tensor> sum_out(const at::Tensor& addend, const at::Tensor& a, const at::Tensor& b,
                           const at::Scalar& beta, const at::Scalar& alpha, at::Tensor& out) {
  return written_out(Form(addend, a, b, beta, alpha), out);
}

template <class InPlace, class Out, auto Form>
struct WritingForms {
  WritingRoute<InPlace, &in_place<Form>> of_in_place;
  WritingRoute<Out, &sum_out<Form>> of_out;
};

namespace aten = at::_ops;

// torch builds `mv` from `addmv_`.
const Route<aten::addmv, &addmv_as_addmm> kAddmv;
const Route<aten::addbmm, &addbmm_as_addmm> kAddbmm;
const Route<aten::dot, &dot_in_fp32> kDot;
const WritingRoute<aten::mm_out, &matmul_out<aten::mm>> kMmOut;
const WritingRoute<aten::bmm_out, &matmul_out<aten::bmm>> kBmmOut;
const WritingForms<aten::addmm_, aten::addmm_out, &usual_sum<aten::addmm>> kAddmmForms;
const WritingForms<aten::baddbmm_, aten::baddbmm_out, &usual_sum<aten::baddbmm>> kBaddbmmForms;
const WritingForms<aten::addmv_, aten::addmv_out, &addmv_as_addmm> kAddmvForms;
const WritingForms<aten::addbmm_, aten::addbmm_out, &addbmm_as_addmm> kAddbmmForms;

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
