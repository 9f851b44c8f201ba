// The pointwise ops between a model's matmuls in mixed precision, with torch's own bits. torch
// first copies a 16-bit operand to fp32 if the other is fp32, as it is in every residual
// connection.
//
// These ops are everywhere, so the report does not count the calls that are left to torch.

#include "stoker/kernels/pointwise.h"

#include <ATen/ops/add.h>
#include <ATen/ops/div.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/tanh.h>

#include "stoker/ops/route.h"

namespace stoker::ops {
namespace {

using kernels::Pointwise;

/// Less than this is not worth a look at the operands.
constexpr int64_t kMinPointwiseSize = 4096;
/// Nor are runs of contiguous elements that are shorter than this.
constexpr int64_t kMinPointwiseRun = 32;

struct PointwiseCall {
  Pointwise::Operation operation;
  at::Tensor a;
  at::Tensor b;       ///< Undefined, a tensor, or a double of no dimensions.
  at::Tensor output;  ///< Undefined for new memory.
};

/// Undefined if the kernel cannot walk the operands. torch's iterator broadcasts them, lays the
/// result out and words any error.
at::Tensor run_pointwise(Isa isa, const PointwiseCall& call) {
  const bool has_two = call.b.defined() && call.b.dim() > 0;
  const bool is_b_wide = has_two && !is_half(call.b);
  at::TensorIteratorConfig config;
  config.check_all_same_dtype(false)
      .declare_static_dtype_and_device((is_b_wide ? call.b : call.a).scalar_type(), at::kCPU)
      .add_output(call.output)
      .add_const_input(call.a);
  if (call.b.defined()) config.add_const_input(call.b);
  const at::TensorIterator iterator = config.build();

  Pointwise job{.operation = call.operation};
  if (iterator.ndim() > std::ssize(job.sizes) || iterator.shape()[0] < kMinPointwiseRun) return {};
  std::ranges::copy(iterator.shape(), job.sizes.begin());
  bool has_runs = true;
  const auto describe = [&](auto& operand, int index) {
    operand.values = {iterator.data_ptr(index), runtime::format_of(iterator.dtype(index))};
    std::ranges::transform(iterator.strides(index), operand.strides.begin(),
                           [&](int64_t bytes) { return bytes / iterator.element_size(index); });
    has_runs &= operand.strides[0] == 1;
  };
  describe(job.output, 0);
  describe(job.right, has_two && !is_b_wide ? 2 : 1);
  if (has_two) {
    describe(job.left, is_b_wide ? 2 : 1);
  } else if (call.b.defined()) {
    job.number = static_cast<float>(*call.b.const_data_ptr<double>());
  }
  if (!has_runs) return {};
  kernels::run(isa, job);
  return iterator.output();
}

bool pointwise_agrees(Isa isa) {
  using enum Pointwise::Operation;
  return std::ranges::all_of(std::array{at::kBFloat16, at::kHalf}, [&](at::ScalarType type) {
    const at::Tensor wide = runtime::sample({75});
    const at::Tensor x = runtime::sample({3, 75}, 1).to(type);
    return run_pointwise(isa, {add, wide, x}).equal(wide.add(x)) &&
           run_pointwise(isa, {multiply, x, x}).equal(x.mul(x)) &&
           run_pointwise(isa, {tanh, x}).equal(x.to(at::kDouble).tanh().to(type));
  });
}

constinit const runtime::KernelChoice kPointwiseChoice("pointwise", &pointwise_agrees, Isa::avx2);

Routed<at::Tensor> route_pointwise(const PointwiseCall& call) {
  const std::optional<Isa> isa = kPointwiseChoice.get();
  at::Tensor result = isa ? run_pointwise(*isa, call) : at::Tensor();
  if (!result.defined()) return kNothingToDo;
  return result;
}

bool is_large_half(const at::Tensor& tensor) {
  return is_half(tensor) && is_plain_cpu(tensor) && tensor.numel() >= kMinPointwiseSize;
}

/// The strides of torch's result follow its fp32 copy, whose own are the operand's if that is
/// dense.
bool go_together(const at::Tensor& half, const at::Tensor& other) {
  return is_large_half(half) && is_plain_cpu(other) && other.dim() > 0 &&
         (other.dtype() == half.dtype() ||
          (other.scalar_type() == at::kFloat && half.is_non_overlapping_and_dense()));
}

bool is_one(const at::Scalar& factor) {
  return (factor.isIntegral(/*includeBool=*/false) || factor.isFloatingPoint()) && factor.equal(1);
}

Routed<at::Tensor> half_add(const at::Tensor& a, const at::Tensor& b, const at::Scalar& alpha) {
  if (!(go_together(a, b) || go_together(b, a)) || !is_one(alpha)) return kNothingToDo;
  return route_pointwise({Pointwise::Operation::add, a, b});
}

Routed<at::Tensor> half_add_in_place(at::Tensor& a, const at::Tensor& b, const at::Scalar& alpha) {
  if (!go_together(b, a) || !is_one(alpha)) return kNothingToDo;
  return route_pointwise({Pointwise::Operation::add, a, b, /*output=*/a});
}

Routed<at::Tensor> half_mul(const at::Tensor& a, const at::Tensor& b) {
  // A Python float comes as a tensor, and torch rounds it no further than to fp32.
  const bool by_number =
      is_large_half(a) && is_plain_cpu(b) && b.dim() == 0 && b.scalar_type() == at::kDouble;
  if (!by_number && !go_together(a, b) && !go_together(b, a)) return kNothingToDo;
  return route_pointwise({Pointwise::Operation::multiply, a, b});
}

Routed<at::Tensor> half_tanh(const at::Tensor& x) {
  if (!is_large_half(x)) return kNothingToDo;
  return route_pointwise({Pointwise::Operation::tanh, x});
}

/// The gradient of a mean over rows, as in a norm that is written out by hand. torch would divide
/// each copy of a row's value, and without vectors.
Routed<at::Tensor> divide_repeated(const at::Tensor& x, const at::Scalar& divisor) {
  if (!is_plain_float(x) || x.numel() < kMinPointwiseSize || x.stride(-1) != 0 ||
      x.size(-1) < kMinPointwiseRun || divisor.isComplex()) {
    return kNothingToDo;
  }
  return ByTorch{new_pointwise_result(x).copy_(x.narrow(-1, 0, 1).div(divisor)), nullptr};
}

const Route<at::_ops::add_Tensor, &half_add> kAdd;
const WritingRoute<at::_ops::add__Tensor, &half_add_in_place> kAddInPlace;
const Route<at::_ops::mul_Tensor, &half_mul> kMul;
const Route<at::_ops::tanh, &half_tanh> kTanh;
const Route<at::_ops::div_Scalar, &divide_repeated> kDivide;

}  // namespace
}  // namespace stoker::ops
