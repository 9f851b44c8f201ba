// LayerNorm and RMSNorm.

#include "stoker/kernels/row_norm.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/native_layer_norm.h>
#include <ATen/ops/native_layer_norm_backward.h>
#include <ATen/ops/rms_norm.h>
#include <ATen/ops/rms_norm_compositeimplicitautograd_dispatch.h>

#include <limits>

#include "stoker/ops/backward.h"
#include "stoker/ops/route.h"

namespace stoker::ops {
namespace {

using Optional = std::optional<at::Tensor>;

/// The output, the means (undefined unless `centred`) and the inverse deviations.
Three normalise_rows(Isa isa, const at::Tensor& input, int64_t dims, const at::Tensor& weight,
                     const at::Tensor& bias, double eps, bool centred) {
  const at::Tensor x = input.contiguous();
  c10::DimVector per_row(x.sizes());
  std::fill(per_row.end() - dims, per_row.end(), 1);
  at::Tensor output = new_floats(x.sizes());
  at::Tensor means = centred ? new_floats(per_row) : at::Tensor();
  at::Tensor inverses = new_floats(per_row);
  kernels::run(isa, kernels::RowNorm{inverses.numel(), x.numel() / inverses.numel(), floats(x),
                                     floats(weight), floats(bias), static_cast<float>(eps),
                                     mutable_floats(output), mutable_floats(means),
                                     mutable_floats(inverses)});
  return {output, means, inverses};
}

/// The wanted gradients of the input, the weight and the bias.
Three differentiate_rows(Isa isa, const at::Tensor& gradient, const at::Tensor& input, int64_t dims,
                         const at::Tensor& weight, const at::Tensor& means,
                         const at::Tensor& inverses, std::array<bool, 3> wanted) {
  const at::Tensor x = input.contiguous();
  const at::Tensor upstream = gradient.contiguous();
  const at::IntArrayRef row = x.sizes().slice(x.dim() - dims);
  at::Tensor dx = wanted[0] ? new_floats(x.sizes()) : at::Tensor();
  at::Tensor dw = wanted[1] ? new_floats(row) : at::Tensor();
  at::Tensor db = wanted[2] ? new_floats(row) : at::Tensor();
  kernels::run(isa, kernels::RowNormBackward{inverses.numel(), x.numel() / inverses.numel(),
                                             floats(upstream), floats(x), floats(weight),
                                             floats(means), floats(inverses), mutable_floats(dx),
                                             mutable_floats(dw), mutable_floats(db)});
  return {dx, dw, db};
}

bool row_norm_agrees(Isa isa) {
  using runtime::sample;
  const at::Tensor x = sample({3, 37});
  const at::Tensor upstream = sample({3, 37}, 1);
  const at::Tensor weight = sample({37}, 2);
  const at::Tensor bias = sample({37}, 3);
  const Three expected = at::native_layer_norm(x, {37}, weight, bias, 1e-5);
  const auto& [output, means, inverses] = expected;
  return nearly_equal(normalise_rows(isa, x, 1, weight, bias, 1e-5, true), expected) &&
         nearly_equal(differentiate_rows(isa, upstream, x, 1, weight, means, inverses, kAllWanted),
                      at::native_layer_norm_backward(upstream, x, {37}, means, inverses, weight,
                                                     bias, kAllWanted));
}

constinit const runtime::KernelChoice kRowNormChoice("row norm", &row_norm_agrees, Isa::avx2);

std::optional<Declined> obstacle(const at::Tensor& input, c10::SymIntArrayRef normalised,
                                 const at::Tensor& weight, const at::Tensor& bias) {
  if (!is_plain_float(input)) return kNotPlainFloat;
  const at::IntArrayRef row = C10_AS_INTARRAYREF_SLOW(normalised);
  const auto dims = static_cast<int64_t>(row.size());
  if (input.numel() == 0 || dims == 0 || dims > input.dim() ||
      input.sizes().slice(input.dim() - dims) != row) {
    return kUnusualShape;
  }
  for (const at::Tensor& operand : {weight, bias}) {
    if (!is_absent_or_vector(operand, c10::multiply_integers(row))) return kNotPlainFloat;
    if (operand.defined() && operand.sizes() != row) return kUnusualShape;
  }
  return std::nullopt;
}

Routed<Three> layer_norm(const at::Tensor& input, c10::SymIntArrayRef row, const Optional& weight,
                         const Optional& bias, double eps) {
  if (const auto declined = obstacle(input, row, or_undefined(weight), or_undefined(bias))) {
    return *declined;
  }
  const std::optional<Isa> isa = kRowNormChoice.get();
  if (!isa) return kNoKernel;
  return normalise_rows(*isa, input, std::ssize(row), or_undefined(weight), or_undefined(bias), eps,
                        true);
}

Routed<Three> layer_norm_backward(const at::Tensor& gradient, const at::Tensor& input,
                                  c10::SymIntArrayRef row, const at::Tensor& means,
                                  const at::Tensor& inverses, const Optional& weight,
                                  const Optional& bias, std::array<bool, 3> wanted) {
  if (const auto declined = obstacle(input, row, or_undefined(weight), or_undefined(bias))) {
    return *declined;
  }
  const int64_t rows = input.numel() / c10::multiply_integers(C10_AS_INTARRAYREF_SLOW(row));
  if (!plain_floats(gradient, means, inverses) || gradient.sizes() != input.sizes() ||
      !is_absent_or_vector(means, rows) || !is_absent_or_vector(inverses, rows)) {
    return kNotPlainFloat;
  }
  const std::optional<Isa> isa = kRowNormChoice.get();
  if (!isa) return kNoKernel;
  return differentiate_rows(*isa, gradient, input, std::ssize(row), or_undefined(weight), means,
                            inverses, wanted);
}

struct RmsNorm : torch::autograd::Function<RmsNorm> {
  struct Facts {
    Isa isa;
    int64_t dims;
    double eps;
  };

  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const Optional& weight, Facts facts) {
    const auto [output, means, inverses] =
        normalise_rows(facts.isa, input, facts.dims, or_undefined(weight), {}, facts.eps, false);
    context->save_for_backward({input, or_undefined(weight), inverses});
    Note<Facts>::write(context, facts);
    return output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const Facts& facts = Note<Facts>::read(context);
    const variable_list saved = context->get_saved_variables();
    const at::Tensor& weight = saved[1];
    if (needs_torch_ops(gradients[0])) return by_torch(gradients[0], saved[0], weight, facts);
    const auto [dx, dw, db] = differentiate_rows(
        facts.isa, gradients[0], saved[0], facts.dims, weight, {}, saved[2],
        {context->needs_input_grad(0), weight.defined() && context->needs_input_grad(1), false});
    return {dx, dw, {}};
  }

  static variable_list by_torch(const at::Tensor& gradient, const at::Tensor& input,
                                const at::Tensor& weight, const Facts& facts) {
    const auto row_mean = [&](const at::Tensor& values) {
      at::Tensor mean = values;
      for (int64_t dim = 1; dim <= facts.dims; ++dim) mean = mean.mean(-dim, /*keepdim=*/true);
      return mean;
    };
    const at::Tensor inverse = (row_mean(input.square()) + facts.eps).rsqrt();
    const at::Tensor normal = input * inverse;
    const at::Tensor g = weight.defined() ? gradient * weight : gradient;
    return {(g - normal * row_mean(g * normal)) * inverse,
            weight.defined() ? (gradient * normal).sum_to_size(weight.sizes()) : at::Tensor(),
            {}};
  }
};

Routed<at::Tensor> rms_norm(const at::Tensor& input, c10::SymIntArrayRef row,
                            const Optional& weight, std::optional<double> eps) {
  const at::Tensor scale = or_undefined(weight);
  if (const auto declined = obstacle(input, row, scale, {})) return *declined;
  if (!input.is_contiguous() || input.suggest_memory_format() != at::MemoryFormat::Contiguous) {
    return Declined{"the input is not contiguous"};
  }
  const std::optional<Isa> isa = kRowNormChoice.get();
  if (!isa) return kNoKernel;
  return RmsNorm::apply(
      input, scale.defined() ? weight : std::nullopt,
      RmsNorm::Facts{*isa, std::ssize(row), eps.value_or(std::numeric_limits<float>::epsilon())});
}

const Route<at::_ops::native_layer_norm, &layer_norm> kLayerNorm;
const Route<at::_ops::native_layer_norm_backward, &layer_norm_backward> kLayerNormBackward;
const Route<at::_ops::rms_norm, &rms_norm, &at::compositeimplicitautograd::rms_norm_symint>
    kRmsNorm;

}  // namespace
}  // namespace stoker::ops
