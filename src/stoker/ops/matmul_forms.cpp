// The rarer forms of a 16-bit matmul, spelt as the usual ones so that they run on the same tiles.
// torch would give them to oneDNN, which keeps memory for each shape, or else to a slow loop.
// A mixture of experts calls `mm` with `out=`, on other numbers of rows in each step.

#include <ATen/ExpandUtils.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/addbmm.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/addmv.h>
#include <ATen/ops/baddbmm.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/dot.h>
#include <ATen/ops/mm.h>

#include "stoker/dispatch/autocast.h"
#include "stoker/ops/route.h"
#include "stoker/runtime/tiles.h"

namespace stoker::ops {
namespace {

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
}  // namespace stoker::ops
