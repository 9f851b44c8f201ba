// FP8 linear layers on a GPU, by torch's scaled matmul. The scales stay on the GPU.

#include <ATen/TensorOperators.h>
#include <ATen/ops/_scaled_mm.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/linalg_vector_norm.h>

#include <cmath>

#include "stoker/kernels/quantize.h"
#include "stoker/ops/backward.h"
#include "stoker/ops/linear_routes.h"
#include "stoker/runtime/cuda.h"

namespace stoker::ops {
namespace {

/// A matrix that stands for `values` times `inverse_scale`. cuBLAS wants both of its sizes to be
/// multiples of 16, so it has a margin of zeros.
struct ScaledMatrix {
  static ScaledMatrix of(const at::Tensor& matrix, at::ScalarType type) {
    const auto margin = [&](int dim) {
      return kernels::round_up(matrix.size(dim), 16) - matrix.size(dim);
    };
    const at::Tensor padded = margin(0) + margin(1) == 0
                                  ? matrix
                                  : at::constant_pad_nd(matrix, {0, margin(1), 0, margin(0)});
    const at::Tensor amax = at::linalg_vector_norm(matrix, INFINITY).to(at::kFloat);
    const at::Tensor scale =
        kernels::fp8_scale(runtime::format_of(type), 1) / amax.clamp_min(kernels::kMinFp8Amax);
    // A scale of one element and two dimensions makes the multiplication fp32.
    return {(padded * scale.view({1, 1})).to(type), scale.reciprocal()};
  }

  ScaledMatrix t() const { return {values.t(), inverse_scale}; }

  at::Tensor values;
  at::Tensor inverse_scale;
};

/// The first `rows` and `columns` of a b.
at::Tensor scaled_matmul(const ScaledMatrix& a, const ScaledMatrix& b, int64_t rows,
                         int64_t columns, at::ScalarType type) {
  return at::_scaled_mm(a.values.contiguous(), b.values.t().contiguous().t(), a.inverse_scale,
                        b.inverse_scale, {}, {}, type)
      .narrow(0, 0, rows)
      .narrow(1, 0, columns);
}

struct ScaledLinear : torch::autograd::Function<ScaledLinear> {
  struct Info {
    c10::DimVector input_shape;
    bool has_bias;
  };

  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight, const Optional& bias, at::ScalarType type) {
    const at::Tensor rows = as_rows(input);
    const ScaledMatrix x = ScaledMatrix::of(rows, type);
    const ScaledMatrix w = ScaledMatrix::of(weight, type);
    context->save_for_backward({weight.requires_grad() ? x.values : at::Tensor(), x.inverse_scale,
                                input.requires_grad() ? w.values : at::Tensor(), w.inverse_scale});
    SavedInfo<Info>::write(context, {c10::DimVector(input.sizes()), bias.has_value()});

    const at::Tensor output =
        scaled_matmul(x, w.t(), rows.size(0), weight.size(0), input.scalar_type()).contiguous();
    if (bias) output.add_(*bias);
    c10::DimVector shape(input.sizes());
    shape.back() = weight.size(0);
    return output.view(shape).tensor_data();  // Autograd would forbid writing to a view.
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    TORCH_CHECK(!c10::GradMode::is_enabled(),
                "an FP8 layer on a GPU cannot be differentiated twice; use dtype='bf16'");
    const Info& info = SavedInfo<Info>::read(context);
    const variable_list saved = context->get_saved_variables();
    const ScaledMatrix x{saved[0], saved[1]};
    const ScaledMatrix w{saved[2], saved[3]};
    const at::Tensor upstream = as_rows(gradients[0]);
    const ScaledMatrix g = ScaledMatrix::of(upstream, at::kFloat8_e5m2);
    const int64_t width = info.input_shape.back();
    variable_list results(4);
    if (w.values.defined()) {
      results[0] = scaled_matmul(g, w, upstream.size(0), width, upstream.scalar_type())
                       .reshape(info.input_shape);
    }
    if (x.values.defined())
      results[1] = scaled_matmul(g.t(), x, upstream.size(1), width, upstream.scalar_type());
    if (info.has_bias) results[2] = upstream.sum(0);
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
  return ByTorch{ScaledLinear::apply(input, weight, if_defined(or_undefined(bias)), type),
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
