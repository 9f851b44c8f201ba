// Linear layers in 16 and 8 bits. The input is saved in that precision, and each gradient is
// written straight in the type of what it belongs to. In 16 bits, no copy of the weight is kept.

#include <ATen/TensorOperators.h>
#include <ATen/ops/_unsafe_view.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/mm.h>

#include <cstring>

#include "stoker/ops/backward.h"
#include "stoker/ops/fp8.h"
#include "stoker/ops/linear_routes.h"
#include "stoker/ops/matmul.h"
#include "stoker/runtime/zero_rows.h"

namespace stoker::ops {
namespace {

using Optional = std::optional<at::Tensor>;

Scaled narrowed(const at::Tensor& tensor, at::ScalarType type) {
  return is_fp8(type) ? quantise_to_fp8(tensor, type) : Scaled{tensor.to(type)};
}

/// Layers that share an input, as attention's three do, share its 16-bit copy too. The values are
/// compared, since a write through `.data` leaves no other trace.
at::Tensor shared_cast(const at::Tensor& input, at::ScalarType type) {
  at::Tensor copy = input.to(type);
  if (copy.is_same(input)) return copy;
  using Weak = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  thread_local Weak latest(at::Tensor().getIntrusivePtr());
  at::Tensor earlier(latest.lock());
  if (earlier.defined() && earlier.scalar_type() == type && earlier.sizes() == copy.sizes() &&
      earlier.strides() == copy.strides() && earlier.is_inference() == copy.is_inference() &&
      std::memcmp(earlier.const_data_ptr(), copy.const_data_ptr(), copy.nbytes()) == 0) {
    return earlier;
  }
  latest = Weak(copy.getIntrusivePtr());
  return copy;
}

/// c = a b + bias. With no `isa`, by torch's 16-bit matmul, and `c` has the type of `a`.
void multiply(std::optional<Isa> isa, const at::Tensor& c, const Scaled& a, const Scaled& b,
              const at::Tensor& bias = {}) {
  if (isa) {
    return multiply_into(*isa, c, a.values, b.values, a.unit * b.unit,
                         bias.defined() ? widened(bias).contiguous() : bias);
  }
  const at::ScalarType type = a.values.scalar_type();
  at::Tensor sums = c;
  bias.defined() ? at::addmm_out(sums, bias, a.values, b.values.to(type))
                 : at::mm_out(sums, a.values, b.values.to(type));
}

/// a b in a backward pass, as a matrix of `type`.
at::Tensor gradient_of_type(at::ScalarType type, std::optional<Isa> isa, const Scaled& a,
                            const Scaled& b) {
  if (!isa) {
    const at::Tensor right = b.values.to(a.values.scalar_type());
    return runtime::torch_mm_without_zero_rows(runtime::fastest_isa(), a.values, right).to(type);
  }
  at::Tensor c = at::empty({a.values.size(0), b.values.size(1)}, type);
  multiply(isa, c, a, b);
  return c;
}

struct NarrowLinear : torch::autograd::Function<NarrowLinear> {
  struct Facts {
    std::optional<Isa> isa;
    at::ScalarType type;  ///< Of the forward product's operands.
    at::ScalarType input_type = at::kFloat;
    at::ScalarType weight_type = at::kFloat;
    float input_unit = 1;
    float weight_unit = 1;
    bool has_bias = false;
    bool weight_is_transposed = false;
  };

  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight, const Optional& bias, Facts facts) {
    const bool in_8_bits = is_fp8(facts.type);
    const Scaled x =
        in_8_bits ? narrowed(input, facts.type) : Scaled{shared_cast(input, facts.type)};
    const Scaled w = in_8_bits || is_half(weight) ? narrowed(weight, facts.type) : Scaled{weight};
    c10::DimVector shape(input.sizes());
    shape.back() = weight.size(0);
    at::Tensor output = at::empty(shape, in_8_bits ? input.scalar_type() : facts.type);
    multiply(facts.isa, as_rows(output), {as_rows(x.values), x.unit}, {w.values.t(), w.unit},
             bias ? bias->to(output.scalar_type()) : at::Tensor());

    context->save_for_backward({weight.requires_grad() ? x.values : at::Tensor(),
                                input.requires_grad() ? w.values : at::Tensor()});
    Note<Facts>::write(
        context, {facts.isa, facts.type, input.scalar_type(), weight.scalar_type(), x.unit, w.unit,
                  bias.has_value(), weight.stride(0) < weight.stride(1)});
    return output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const Facts& facts = Note<Facts>::read(context);
    const variable_list saved = context->get_saved_variables();
    const at::Tensor& x = saved[0];
    const at::Tensor& w = saved[1];
    const at::Tensor upstream = as_rows(gradients[0]);
    const bool wants_dx = w.defined() && context->needs_input_grad(0);
    const bool wants_dw = x.defined() && context->needs_input_grad(1);
    at::Tensor dx;
    at::Tensor dw;
    if (needs_torch_ops(upstream)) {
      // Rounding has the derivative of the identity.
      const auto restored = [](const at::Tensor& values, float unit, at::ScalarType type,
                               int input) {
        return as_input((values.detach().to(at::kFloat) * unit).to(type), input).to(at::kFloat);
      };
      const at::Tensor g = gradients[0].to(at::kFloat);
      if (wants_dx) dx = g.matmul(restored(w, facts.weight_unit, facts.weight_type, 1));
      if (wants_dw) {
        dw = as_rows(g).t().mm(as_rows(restored(x, facts.input_unit, facts.input_type, 0)));
      }
    } else if (wants_dx || wants_dw) {
      const Scaled g = narrowed(upstream, is_fp8(facts.type) ? at::kFloat8_e5m2 : facts.type);
      if (wants_dx) {
        c10::DimVector shape(gradients[0].sizes());
        shape.back() = w.size(1);
        dx = at::_unsafe_view(
            gradient_of_type(facts.input_type, facts.isa, g, {w, facts.weight_unit}), shape);
      }
      if (wants_dw) {
        at::Tensor left = g.values;
        at::Tensor right = as_rows(x);
        if (facts.weight_is_transposed) std::swap(left, right);
        dw = gradient_of_type(facts.weight_type, facts.isa, {left.t(), g.unit},
                              {right, facts.input_unit});
        if (facts.weight_is_transposed) dw = dw.t();
      }
    }
    const bool wants_db = facts.has_bias && context->needs_input_grad(2);
    return {dx, dw, wants_db ? upstream.sum(0) : at::Tensor(), {}};
  }
};

Routed<at::Tensor> linear(at::ScalarType type, const at::Tensor& input, const at::Tensor& weight,
                          const Optional& given_bias) {
  const bool in_8_bits = is_fp8(type);
  if (!in_8_bits && (!is_half(type) || runtime::current_scope()->fp8)) return kNothingToDo;
  const at::Tensor bias = or_undefined(given_bias);
  if (!is_plain_float_or_half(input) || !is_plain_float_or_half(weight) ||
      (bias.defined() && !is_plain_float_or_half(bias)) ||
      (in_8_bits && input.dtype() != weight.dtype())) {
    return kUnusualTensor;
  }
  if (!is_usual_layer(input, weight, bias)) return kUnusualShape;
  // With few rows, casting the weight for torch would cost more than its faster product saves.
  constexpr int64_t kFewRows = 64;
  const bool by_torch = runtime::leaves_matmuls_to_torch(type) &&
                        (is_half(weight) || input.numel() > kFewRows * input.size(-1));
  const std::optional<Isa> isa = by_torch ? std::nullopt : narrow_product_isa();
  if (!isa && !by_torch) return kNoKernel;
  at::Tensor output = NarrowLinear::apply(input, weight, bias.defined() ? given_bias : std::nullopt,
                                          NarrowLinear::Facts{isa, type});
  if (by_torch) return ByTorch{std::move(output), kNative.reason};
  return output;
}

const LinearRoutes<BeforeAutocast, &linear> kIn16Bits;
const LinearRoutes<BeforeAutogradInFp8, &linear> kIn8Bits;

}  // namespace
}  // namespace stoker::ops
