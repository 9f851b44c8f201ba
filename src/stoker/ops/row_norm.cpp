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

/// The type that torch gives a layer norm's statistics and the gradients of its parameters.
at::ScalarType parameter_type(const at::Tensor& input, const at::Tensor& weight,
                              const at::Tensor& bias) {
  return (weight.defined() ? weight : bias.defined() ? bias : input).scalar_type();
}

/// Rounds the two small results of either pass, which the kernels give in fp32.
Three with_vectors_in(at::ScalarType type, const Three& results) {
  const auto& [large, first, second] = results;
  return {large, in_type(type, first), in_type(type, second)};
}

/// The output, the means (undefined unless `centred`) and the inverse deviations.
Three normalise_rows(Isa isa, const at::Tensor& input, int64_t dims, const at::Tensor& weight,
                     const at::Tensor& bias, double eps, bool centred) {
  const at::Tensor x = input.contiguous();
  c10::DimVector per_row(x.sizes());
  std::fill(per_row.end() - dims, per_row.end(), 1);
  at::Tensor output = at::empty(x.sizes(), x.options());
  at::Tensor means = centred ? new_floats(per_row) : at::Tensor();
  at::Tensor inverses = new_floats(per_row);
  kernels::run(isa, kernels::RowNorm{inverses.numel(), x.numel() / inverses.numel(), array_of(x),
                                     floats(widened(weight)), floats(widened(bias)),
                                     static_cast<float>(eps), mutable_array_of(output),
                                     mutable_floats(means), mutable_floats(inverses)});
  return {output, means, inverses};
}

/// The wanted gradients of the input, the weight and the bias.
Three differentiate_rows(Isa isa, const at::Tensor& gradient, const at::Tensor& input, int64_t dims,
                         const at::Tensor& weight, const at::Tensor& means,
                         const at::Tensor& inverses, std::array<bool, 3> wanted) {
  const at::Tensor x = input.contiguous();
  const at::Tensor upstream = gradient.contiguous();
  const at::IntArrayRef row = x.sizes().slice(x.dim() - dims);
  at::Tensor dx = wanted[0] ? at::empty(x.sizes(), x.options()) : at::Tensor();
  at::Tensor dw = wanted[1] ? new_floats(row) : at::Tensor();
  at::Tensor db = wanted[2] ? new_floats(row) : at::Tensor();
  kernels::run(
      isa, kernels::RowNormBackward{inverses.numel(), x.numel() / inverses.numel(),
                                    array_of(upstream), array_of(x), floats(widened(weight)),
                                    floats(widened(means)), floats(widened(inverses)),
                                    mutable_array_of(dx), mutable_floats(dw), mutable_floats(db)});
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

bool is_vector_of(at::ScalarType type, const at::Tensor& tensor, int64_t size) {
  return is_plain_cpu(tensor) && tensor.scalar_type() == type && tensor.numel() == size &&
         tensor.is_contiguous();
}

/// The parameters are alike: fp32, or of the input's type.
std::optional<Declined> reason_to_decline(const at::Tensor& input, c10::SymIntArrayRef normalised,
                                          const at::Tensor& weight, const at::Tensor& bias) {
  const at::ScalarType type = parameter_type(input, weight, bias);
  if (!is_plain_float_or_half(input) || (type != at::kFloat && type != input.scalar_type())) {
    return kUnusualTensor;
  }
  const at::IntArrayRef row = C10_AS_INTARRAYREF_SLOW(normalised);
  const auto dims = static_cast<int64_t>(row.size());
  if (input.numel() == 0 || dims == 0 || dims > input.dim() ||
      input.sizes().slice(input.dim() - dims) != row) {
    return kUnusualShape;
  }
  for (const at::Tensor& operand : {weight, bias}) {
    if (!operand.defined()) continue;
    if (!is_vector_of(type, operand, c10::multiply_integers(row))) return kUnusualTensor;
    if (operand.sizes() != row) return kUnusualShape;
  }
  return std::nullopt;
}

Routed<Three> layer_norm(const at::Tensor& input, c10::SymIntArrayRef row, const Optional& weight,
                         const Optional& bias, double eps) {
  if (const auto declined =
          reason_to_decline(input, row, or_undefined(weight), or_undefined(bias))) {
    return *declined;
  }
  const std::optional<Isa> isa = kRowNormChoice.get();
  if (!isa) return kNoKernel;
  return with_vectors_in(parameter_type(input, or_undefined(weight), or_undefined(bias)),
                         normalise_rows(*isa, input, std::ssize(row), or_undefined(weight),
                                        or_undefined(bias), eps, true));
}

Routed<Three> layer_norm_backward(const at::Tensor& gradient, const at::Tensor& input,
                                  c10::SymIntArrayRef row, const at::Tensor& means,
                                  const at::Tensor& inverses, const Optional& weight,
                                  const Optional& bias, std::array<bool, 3> wanted) {
  if (const auto declined =
          reason_to_decline(input, row, or_undefined(weight), or_undefined(bias))) {
    return *declined;
  }
  const int64_t rows = input.numel() / c10::multiply_integers(C10_AS_INTARRAYREF_SLOW(row));
  const at::ScalarType type = parameter_type(input, or_undefined(weight), or_undefined(bias));
  if (!plain_and_alike(gradient, input) || gradient.sizes() != input.sizes() ||
      !is_vector_of(type, means, rows) || !is_vector_of(type, inverses, rows)) {
    return kUnusualTensor;
  }
  const std::optional<Isa> isa = kRowNormChoice.get();
  if (!isa) return kNoKernel;
  return with_vectors_in(type, differentiate_rows(*isa, gradient, input, std::ssize(row),
                                                  or_undefined(weight), means, inverses, wanted));
}

struct RmsNorm : torch::autograd::Function<RmsNorm> {
  struct Info {
    Isa isa;
    int64_t dims;
    double eps;
  };

  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const Optional& weight, Info info) {
    const auto [output, means, inverses] =
        normalise_rows(info.isa, input, info.dims, or_undefined(weight), {}, info.eps, false);
    // torch saves an fp32 copy of a 16-bit input, which the user may therefore change in place.
    context->save_for_backward(
        {is_half(input) ? snapshot(input) : input, or_undefined(weight), inverses});
    SavedInfo<Info>::write(context, info);
    return output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const Info& info = SavedInfo<Info>::read(context);
    const variable_list saved = context->get_saved_variables();
    const at::Tensor& weight = saved[1];
    // Autograd rounds each gradient to the type of what it belongs to.
    if (needs_torch_ops(gradients[0])) {
      return by_torch(widened(gradients[0]), widened(as_input(saved[0], 0)), weight, info);
    }
    const auto [dx, dw, db] = differentiate_rows(
        info.isa, gradients[0], saved[0], info.dims, weight, {}, saved[2],
        {context->needs_input_grad(0), weight.defined() && context->needs_input_grad(1), false});
    return {dx, dw, {}};
  }

  static variable_list by_torch(const at::Tensor& gradient, const at::Tensor& input,
                                const at::Tensor& weight, const Info& info) {
    const auto row_mean = [&](const at::Tensor& values) {
      at::Tensor mean = values;
      for (int64_t dim = 1; dim <= info.dims; ++dim) mean = mean.mean(-dim, /*keepdim=*/true);
      return mean;
    };
    const at::Tensor inverse = (row_mean(input.square()) + info.eps).rsqrt();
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
  if (const auto declined = reason_to_decline(input, row, scale, {})) return *declined;
  if (!input.is_contiguous() || input.suggest_memory_format() != at::MemoryFormat::Contiguous) {
    return Declined{"the input is not contiguous"};
  }
  const std::optional<Isa> isa = kRowNormChoice.get();
  if (!isa) return kNoKernel;
  return RmsNorm::apply(
      input, if_defined(scale),
      RmsNorm::Info{*isa, std::ssize(row), eps.value_or(std::numeric_limits<float>::epsilon())});
}

const Route<at::_ops::native_layer_norm, &layer_norm> kLayerNorm;
const Route<at::_ops::native_layer_norm_backward, &layer_norm_backward> kLayerNormBackward;
const Route<at::_ops::rms_norm, &rms_norm, &at::compositeimplicitautograd::rms_norm_symint>
    kRmsNorm;

}  // namespace
}  // namespace stoker::ops
