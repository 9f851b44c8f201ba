// FP8 linear layers on a GPU, by torch's scaled product. The scales stay on the GPU.

#include <ATen/TensorOperators.h>
#include <ATen/ops/_scaled_mm.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/linalg_vector_norm.h>

#include <cmath>

#include "stoker/kernels/fp8.h"
#include "stoker/ops/backward.h"
#include "stoker/ops/linear_routes.h"
#include "stoker/runtime/cuda.h"

namespace stoker::ops {
namespace {

using Optional = std::optional<at::Tensor>;

/// A matrix that stands for `values` times `unit`. cuBLAS wants both of its sizes to be multiples
/// of 16, so it has a margin of zeros.
struct Operand {
  static Operand of(const at::Tensor& matrix, at::ScalarType type) {
    const auto margin = [&](int dim) {
      return kernels::round_up(matrix.size(dim), 16) - matrix.size(dim);
    };
    const at::Tensor padded = margin(0) + margin(1) == 0
                                  ? matrix
                                  : at::constant_pad_nd(matrix, {0, margin(1), 0, margin(0)});
    const at::Tensor top = at::linalg_vector_norm(matrix, INFINITY).to(at::kFloat);
    const at::Tensor scale =
        kernels::fp8_scale(runtime::format_of(type), 1) / top.clamp_min(kernels::kMinFp8Amax);
    // A scale of one element and two dimensions makes the product fp32.
    return {(padded * scale.view({1, 1})).to(type), scale.reciprocal()};
  }

  Operand t() const { return {values.t(), unit}; }

  at::Tensor values;
  at::Tensor unit;
};

/// The first `rows` and `columns` of a b.
at::Tensor scaled_product(const Operand& a, const Operand& b, int64_t rows, int64_t columns,
                          at::ScalarType type) {
  return at::_scaled_mm(a.values.contiguous(), b.values.t().contiguous().t(), a.unit, b.unit, {},
                        {}, type)
      .narrow(0, 0, rows)
      .narrow(1, 0, columns);
}

struct ScaledLinear : torch::autograd::Function<ScaledLinear> {
  struct Facts {
    c10::DimVector input_shape;
    bool has_bias;
  };

  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight, const Optional& bias, at::ScalarType type) {
    const at::Tensor rows = as_rows(input);
    const Operand x = Operand::of(rows, type);
    const Operand w = Operand::of(weight, type);
    context->save_for_backward({weight.requires_grad() ? x.values : at::Tensor(), x.unit,
                                input.requires_grad() ? w.values : at::Tensor(), w.unit});
    Note<Facts>::write(context, {c10::DimVector(input.sizes()), bias.has_value()});

    const at::Tensor output =
        scaled_product(x, w.t(), rows.size(0), weight.size(0), input.scalar_type()).contiguous();
    if (bias) output.add_(*bias);
    c10::DimVector shape(input.sizes());
    shape.back() = weight.size(0);
    return output.view(shape).tensor_data();  // Autograd would forbid writing to a view.
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    TORCH_CHECK(!c10::GradMode::is_enabled(),
                "an FP8 layer on a GPU cannot be differentiated twice; use dtype='bf16'");
    const Facts& facts = Note<Facts>::read(context);
    const variable_list saved = context->get_saved_variables();
    const Operand x{saved[0], saved[1]};
    const Operand w{saved[2], saved[3]};
    const at::Tensor upstream = as_rows(gradients[0]);
    const Operand g = Operand::of(upstream, at::kFloat8_e5m2);
    const int64_t width = facts.input_shape.back();
    variable_list results(4);
    if (w.values.defined()) {
      results[0] = scaled_product(g, w, upstream.size(0), width, upstream.scalar_type())
                       .reshape(facts.input_shape);
    }
    if (x.values.defined())
      results[1] = scaled_product(g.t(), x, upstream.size(1), width, upstream.scalar_type());
    if (facts.has_bias) results[2] = upstream.sum(0);
    return results;
  }
};

Routed<at::Tensor> scaled_linear(at::ScalarType type, const at::Tensor& input,
                                 const at::Tensor& weight, const Optional& bias) {
  if (!runtime::is_plain_gpu(input) || !runtime::is_plain_gpu(weight) ||
      input.dtype() != weight.dtype() || (input.scalar_type() != at::kFloat && !is_half(input))) {
    return Declined{"not plain GPU tensors of fp32, bf16 or fp16 alike"};
  }
  if (!is_usual_layer(input, weight, or_undefined(bias))) return kUnusualShape;
  const dispatch::Autocast off(input.device().type(), std::nullopt);
  return ByTorch{
      ScaledLinear::apply(input, weight, or_undefined(bias).defined() ? bias : std::nullopt, type),
      "in FP8, by torch's scaled matmul"};
}

template <c10::DispatchKey Key>
struct BeforeGpuAutograd : BeforeAutogradInFp8 {
  static constexpr c10::DispatchKey kKey = Key;
};

const LinearRoutes<BeforeGpuAutograd<dispatch::kGpuAutogradKeys[0]>, &scaled_linear> kOnCuda;
const LinearRoutes<BeforeGpuAutograd<dispatch::kGpuAutogradKeys[1]>, &scaled_linear> kOnSpareDevice;

}  // namespace
}  // namespace stoker::ops
