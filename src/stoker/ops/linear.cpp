// Linear layers in 16 and 8 bits. The input is saved in that precision, and each gradient is
// written straight in the type of what it belongs to. In 16 bits the matmul rounds as it packs, so
// that nothing is copied but an input that is to be saved.

#include <ATen/TensorOperators.h>
#include <ATen/ops/_unsafe_view.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/mm.h>

#include <cmath>
#include <cstring>

#include "stoker/kernels/gemm.h"
#include "stoker/kernels/quantize.h"
#include "stoker/ops/backward.h"
#include "stoker/ops/linear_routes.h"
#include "stoker/ops/matmul.h"
#include "stoker/runtime/zero_rows.h"

namespace stoker::ops {
namespace {

/// A tensor that stands for `values` times `inverse_scale`.
struct Scaled {
  at::Tensor values;
  float inverse_scale = 1;
};

Scaled scaled_by_kernel(Isa isa, const at::Tensor& tensor, at::ScalarType type) {
  const at::Tensor input = tensor.is_non_overlapping_and_dense() ? tensor : tensor.contiguous();
  Scaled result{at::empty_like(input, type)};
  kernels::run(isa, kernels::QuantiseToFp8{input.numel(), array_of(input),
                                           mutable_array_of(result.values), &result.inverse_scale});
  return result;
}

Scaled scaled_by_torch(const at::Tensor& tensor, at::ScalarType type) {
  const auto amax = tensor.abs().max().item<float>();
  const float scale = kernels::fp8_scale(runtime::format_of(type), amax);
  return {(tensor.to(at::kFloat) * scale).to(type), std::isfinite(amax) ? 1 / scale : NAN};
}

bool fp8_agrees(Isa isa) {
  const at::Tensor values = runtime::sample({37}).pow(9);
  const auto matches = [&](at::ScalarType type) {
    const Scaled ours = scaled_by_kernel(isa, values, type);
    const Scaled torchs = scaled_by_torch(values, type);
    return ours.inverse_scale == torchs.inverse_scale &&
           ours.values.view(at::kByte).equal(torchs.values.view(at::kByte));
  };
  return matches(at::kFloat8_e4m3fn) && matches(at::kFloat8_e5m2);
}

constinit const runtime::KernelChoice kFp8Choice("FP8", &fp8_agrees);

/// For an 8-bit `type`, the tensor is first scaled so that its largest magnitude is the type's. If
/// an element is not finite, the inverse scale is then NaN.
Scaled in_low_precision(const at::Tensor& tensor, at::ScalarType type) {
  if (!is_fp8(type)) return {tensor.to(type)};
  const std::optional<Isa> isa = kFp8Choice.get();
  return isa ? scaled_by_kernel(*isa, tensor, type) : scaled_by_torch(tensor, type);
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

/// With no `isa`, by torch's 16-bit matmul, and `c` has the type of `a`.
void run_matmul(std::optional<Isa> isa, Matmul call) {
  if (isa) {
    if (call.bias.defined()) call.bias = widened(call.bias).contiguous();
    return call.run(*isa);
  }
  const at::Tensor right = call.b.to(call.a.scalar_type());
  call.bias.defined() ? at::addmm_out(call.c, call.bias, call.a, right)
                      : at::mm_out(call.c, call.a, right);
}

/// A backward pass's matmul, as a new matrix of `type`.
at::Tensor gradient_of_type(at::ScalarType type, std::optional<Isa> isa, Matmul call) {
  if (!isa) {
    const at::Tensor right = call.b.to(call.a.scalar_type());
    return runtime::torch_mm_without_zero_rows(runtime::fastest_isa(), call.a, right).to(type);
  }
  call.c = at::empty({call.a.size(0), call.b.size(1)}, type);
  call.run(*isa);
  return call.c;
}

/// Whether the weight's matmul can sum the bias's gradient as it packs. A thin one packs nothing.
bool can_sum_bias(const at::Tensor& upstream, const at::Tensor& input) {
  return upstream.size(0) > 1 && upstream.is_contiguous() &&
         std::min(upstream.size(1), input.size(-1)) > kernels::Gemm::kMaxThin;
}

struct LowPrecisionLinear : torch::autograd::Function<LowPrecisionLinear> {
  struct Info {
    std::optional<Isa> isa;
    at::ScalarType type;  ///< Of the forward matmul's operands.
    at::ScalarType input_type = at::kFloat;
    at::ScalarType weight_type = at::kFloat;
    std::optional<at::ScalarType> bias_type;
    float input_inverse_scale = 1;
    float weight_inverse_scale = 1;
    bool weight_is_transposed = false;
  };

  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight, const Optional& bias, Info info) {
    const bool in_8_bits = is_fp8(info.type);
    const bool copies_input = weight.requires_grad() || is_half(input) || !info.isa;
    const Scaled x = in_8_bits ? in_low_precision(input, info.type)
                               : Scaled{copies_input ? shared_cast(input, info.type) : input};
    const Scaled w =
        in_8_bits || is_half(weight) ? in_low_precision(weight, info.type) : Scaled{weight};
    c10::DimVector shape(input.sizes());
    shape.back() = weight.size(0);
    at::Tensor output = at::empty(shape, in_8_bits ? input.scalar_type() : info.type);
    run_matmul(info.isa, {as_rows(output), as_rows(x.values), w.values.t(), info.type,
                          x.inverse_scale * w.inverse_scale,
                          bias ? bias->to(output.scalar_type()) : at::Tensor()});

    context->save_for_backward({weight.requires_grad() ? x.values : at::Tensor(),
                                input.requires_grad() ? w.values : at::Tensor()});
    context->set_materialize_grads(false);
    SavedInfo<Info>::write(
        context, {info.isa, info.type, input.scalar_type(), weight.scalar_type(),
                  bias ? std::optional(bias->scalar_type()) : std::nullopt, x.inverse_scale,
                  w.inverse_scale, weight.stride(0) < weight.stride(1)});
    return output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    if (!gradients[0].defined()) return variable_list(4);
    const Info& info = SavedInfo<Info>::read(context);
    const variable_list saved = context->get_saved_variables();
    const at::Tensor& x = saved[0];
    const at::Tensor& w = saved[1];
    const at::Tensor upstream = as_rows(gradients[0]);
    const bool wants_dx = w.defined() && context->needs_input_grad(0);
    const bool wants_dw = x.defined() && context->needs_input_grad(1);
    const bool wants_db = info.bias_type && context->needs_input_grad(2);
    at::Tensor dx;
    at::Tensor dw;
    at::Tensor db;
    if (needs_torch_ops(upstream)) {
      // Rounding has the derivative of the identity.
      const auto restored = [](const at::Tensor& values, float inverse_scale, at::ScalarType type,
                               int input) {
        return as_input((values.detach().to(at::kFloat) * inverse_scale).to(type), input)
            .to(at::kFloat);
      };
      const at::Tensor g = gradients[0].to(at::kFloat);
      if (wants_dx) dx = g.matmul(restored(w, info.weight_inverse_scale, info.weight_type, 1));
      if (wants_dw) {
        dw = as_rows(g).t().mm(as_rows(restored(x, info.input_inverse_scale, info.input_type, 0)));
      }
    } else if (wants_dx || wants_dw) {
      const Scaled g = in_low_precision(upstream, is_fp8(info.type) ? at::kFloat8_e5m2 : info.type);
      if (wants_dx) {
        c10::DimVector shape(gradients[0].sizes());
        shape.back() = w.size(1);
        const Matmul call{.a = g.values,
                          .b = w,
                          .type = info.type,
                          .alpha = g.inverse_scale * info.weight_inverse_scale};
        dx = at::_unsafe_view(gradient_of_type(info.input_type, info.isa, call), shape);
      }
      if (wants_dw) {
        at::Tensor left = g.values;
        at::Tensor right = as_rows(x);
        if (info.weight_is_transposed) std::swap(left, right);
        if (wants_db && info.isa && is_half(info.type) && can_sum_bias(g.values, x)) {
          db = new_floats({upstream.size(1)});
        }
        dw = gradient_of_type(info.weight_type, info.isa,
                              {.a = left.t(),
                               .b = right,
                               .alpha = g.inverse_scale * info.input_inverse_scale,
                               .sums = db,
                               .sums_are_of_a = !info.weight_is_transposed});
        if (info.weight_is_transposed) dw = dw.t();
      }
    }
    if (wants_db && !db.defined()) {
      db = upstream.sum(0, /*keepdim=*/false,
                        c10::promoteTypes(upstream.scalar_type(), *info.bias_type));
    }
    return {dx, dw, db, {}};
  }
};

Routed<at::Tensor> linear(at::ScalarType type, const at::Tensor& input, const at::Tensor& weight,
                          const Optional& given_bias) {
  const bool in_8_bits = is_fp8(type);
  if (!in_8_bits && (!is_half(type) || dispatch::current_scope()->fp8)) return kNothingToDo;
  const at::Tensor bias = or_undefined(given_bias);
  if (!is_plain_float_or_half(input) || !is_plain_float_or_half(weight) ||
      (bias.defined() && !is_plain_float_or_half(bias)) ||
      (in_8_bits && input.dtype() != weight.dtype())) {
    return kUnusualTensor;
  }
  if (!is_usual_layer(input, weight, bias)) return kUnusualShape;
  // With few rows, casting the weight for torch would cost more than its faster matmul saves.
  constexpr int64_t kFewRows = 64;
  const bool by_torch = runtime::leaves_matmuls_to_torch(type) &&
                        (is_half(weight) || input.numel() > kFewRows * input.size(-1));
  const std::optional<Isa> isa = by_torch ? std::nullopt : low_precision_matmul_isa();
  if (!isa && !by_torch) return kNoKernel;
  at::Tensor output = LowPrecisionLinear::apply(input, weight, if_defined(bias),
                                                LowPrecisionLinear::Info{isa, type});
  if (by_torch) return ByTorch{std::move(output), kNative.reason};
  return output;
}

const LinearRoutes<BeforeAutocast, &linear> kIn16Bits;
const LinearRoutes<BeforeAutogradInFp8, &linear> kIn8Bits;

}  // namespace
}  // namespace stoker::ops
