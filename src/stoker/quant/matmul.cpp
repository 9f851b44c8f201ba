#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>

#include "stoker/dispatch/autocast.h"
#include "stoker/dispatch/modes.h"
#include "stoker/kernels/gemm.h"
#include "stoker/quant/blocks.h"
#include "stoker/runtime/arrays.h"
#include "stoker/runtime/kernel_choice.h"
#include "stoker/runtime/zero_rows.h"

namespace stoker::quant {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// A quantised matrix or its transpose, as the right side of a matmul.
struct QuantizedOperand {
  const Quantized& matrix;
  bool is_transposed;
  /// What the left side is read as. Only fp32 is read as another.
  at::ScalarType type = at::kFloat;
  at::ScalarType result_type = at::kFloat;

  int64_t depth() const { return matrix.shape()[is_transposed ? 1 : 0]; }
  int64_t columns() const { return matrix.shape()[is_transposed ? 0 : 1]; }

  std::vector<int64_t> result_shape(const at::Tensor& input) const {
    std::vector<int64_t> shape = input.sizes().vec();
    shape.back() = columns();
    return shape;
  }
};

at::Tensor as_rows(const at::Tensor& tensor) {
  const at::IntArrayRef leading = tensor.sizes().slice(0, tensor.dim() - 1);
  return tensor.reshape({c10::multiply_integers(leading), tensor.size(-1)});
}

/// The kernel dequantises each part of the matrix as it packs it into the cache.
at::Tensor by_kernel(Isa isa, const at::Tensor& input, QuantizedOperand right,
                     const kernels::QuantizedBlocks& blocks, const at::Tensor& bias) {
  const at::Tensor rows = as_rows(input).contiguous();
  const at::Tensor addend = bias.defined() ? bias.to(at::kFloat).contiguous() : bias;
  at::Tensor result = at::empty(right.result_shape(input), right.result_type);
  const kernels::Array a = read_as(runtime::format_of(right.type), runtime::array_of(rows));
  kernels::Operand b{.row_stride = right.matrix.shape()[1], .blocks = &blocks};
  if (right.is_transposed) std::swap(b.row_stride, b.column_stride);
  runtime::run_without_zero_rows(isa, kernels::Gemm{.rows = rows.size(0),
                                                    .columns = right.columns(),
                                                    .depth = right.depth(),
                                                    .a = {a, right.depth()},
                                                    .b = b,
                                                    .c = runtime::mutable_array_of(result),
                                                    .bias = floats(addend)});
  return result;
}

/// By torch's matmul, on a chunk of the matrix's rows at a time. Any transform can follow this.
at::Tensor by_torch_in_chunks(const at::Tensor& input, QuantizedOperand right,
                              const at::Tensor& bias) {
  const int64_t chunk_size = input.is_cpu() ? 1 << 19 : 1 << 24;
  const int64_t height = right.matrix.shape()[0];
  const int64_t width = right.matrix.shape()[1];
  const int64_t step = kernels::round_up(chunk_size / std::max<int64_t>(width, 1) + 1, 64);
  const at::ScalarType type = right.type;
  const at::Tensor rows = as_rows(input).to(type);
  const auto finished = [&](const at::Tensor& result) {
    return (bias.defined() ? result + bias : result)
        .to(right.result_type)
        .view(right.result_shape(input));
  };
  if (step >= height) {
    const at::Tensor whole = right.matrix.dequantize(type);
    return finished(rows.mm(right.is_transposed ? whole.t() : whole));
  }
  const at::Tensor result =
      right.is_transposed
          ? rows.new_empty({rows.size(0), height})
          : rows.new_zeros({rows.size(0), width}, c10::promoteTypes(type, at::kFloat));
  for (int64_t top = 0; top < height; top += step) {
    const int64_t count = std::min(step, height - top);
    const at::Tensor chunk =
        right.matrix.dequantize_range(top * width, count * width, type).view({count, width});
    right.is_transposed ? result.narrow(1, top, count).copy_(rows.mm(chunk.t()))
                        : result.add_(rows.narrow(1, top, count).mm(chunk));
  }
  return finished(result);
}

bool matmul_agrees(Isa isa) {
  const at::Tensor input = runtime::sample({13, 37});
  return std::ranges::all_of(std::array{Format::q8_0, Format::nf4}, [&](Format format) {
    const Quantized matrix = quantize(runtime::sample({37, 37}, 1), format);
    const kernels::QuantizedBlocks blocks{block_format(format), matrix.codes().const_data_ptr(),
                                          matrix.scales().const_data_ptr()};
    return std::ranges::all_of(std::array{false, true}, [&](bool is_transposed) {
      const QuantizedOperand right{matrix, is_transposed};
      return runtime::nearly_equal(by_kernel(isa, input, right, blocks, {}),
                                   by_torch_in_chunks(input, right, {}));
    });
  });
}

constinit const runtime::KernelChoice kMatmulChoice("quantised matmul", &matmul_agrees);

/// With instructions that only torch uses, and enough rows, torch's matmul repays the copies.
bool is_faster_by_torch(const at::Tensor& input, at::ScalarType type) {
  constexpr int64_t kFewRows = 64;
  return runtime::leaves_matmuls_to_torch(type) && input.numel() > kFewRows * input.size(-1);
}

at::Tensor multiply(const at::Tensor& input, QuantizedOperand right, const at::Tensor& bias);

struct QuantizedMatmul : torch::autograd::Function<QuantizedMatmul> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const std::optional<at::Tensor>& given_bias, QuantizedOperand right) {
    const Quantized& matrix = right.matrix;
    context->save_for_backward({matrix.codes(), matrix.scales()});
    context->saved_data["matrix"] = std::tuple(static_cast<int64_t>(matrix.format()),
                                               matrix.shape().vec(), right.is_transposed);
    context->saved_data["type"] = right.type;
    context->saved_data["input_type"] = input.scalar_type();
    context->saved_data["has_bias"] = given_bias.has_value();

    const at::Tensor bias = given_bias.value_or(at::Tensor());
    const std::optional<kernels::QuantizedBlocks> blocks = blocks_of(matrix);
    const std::optional<Isa> isa = kMatmulChoice.get();
    // Autograd lets no one change a view in place that a function of this kind has returned.
    if (!blocks || !isa || !is_plain_float_or_half(input) || input.numel() == 0 ||
        right.columns() == 0) {
      return by_torch_in_chunks(input, right, bias).tensor_data();
    }
    if (!is_faster_by_torch(input, right.type)) return by_kernel(*isa, input, right, *blocks, bias);
    const auto by_torch = [&](const at::Tensor& rows) {
      return by_torch_in_chunks(rows, right, bias);
    };
    return runtime::map_without_zero_rows(*isa, as_rows(input), by_torch)
        .view(right.result_shape(input))
        .tensor_data();
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    const auto [format, shape, is_transposed] =
        context->saved_data["matrix"].to<std::tuple<int64_t, std::vector<int64_t>, bool>>();
    const Quantized matrix(static_cast<Format>(format), saved[0], saved[1], shape);
    const at::Tensor& upstream = gradients[0];
    const bool wants_db = context->saved_data["has_bias"].toBool() && context->needs_input_grad(1);
    const QuantizedOperand back{matrix, !is_transposed, context->saved_data["type"].toScalarType(),
                                context->saved_data["input_type"].toScalarType()};
    return {context->needs_input_grad(0) ? multiply(upstream, back, {}) : at::Tensor(),
            wants_db ? as_rows(upstream).sum(0) : at::Tensor(),
            {}};
  }
};

/// A C++ autograd function cannot serve a tracer, forward-mode AD, functorch or a tensor subclass.
bool is_transformed(const at::Tensor& tensor) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet kWrappers({Key::Python, Key::Batched, Key::FuncTorchBatched,
                                           Key::FuncTorchGradWrapper, Key::Functionalize});
  return tensor.defined() && (tensor.key_set().has_any(kWrappers) ||
                              tensor._fw_grad(/*level=*/0).defined() || dispatch::is_traced());
}

at::Tensor multiply(const at::Tensor& input, QuantizedOperand right, const at::Tensor& bias) {
  const dispatch::Autocast off(input.device().type(), std::nullopt);
  if (is_transformed(input) || is_transformed(bias)) return by_torch_in_chunks(input, right, bias);
  return QuantizedMatmul::apply(input, bias.defined() ? std::optional(bias) : std::nullopt, right);
}

at::Tensor checked_matmul(const at::Tensor& input, QuantizedOperand right, const at::Tensor& bias) {
  const at::IntArrayRef shape = right.matrix.shape();
  TORCH_CHECK_VALUE(shape.size() == 2, "a quantised weight must be a matrix, but has shape ",
                    shape);
  TORCH_CHECK_VALUE(input.dim() > 0 && input.size(-1) == right.depth(), "a weight of shape ", shape,
                    " takes inputs whose last size is ", right.depth(), ", but got shape ",
                    input.sizes());
  TORCH_CHECK_VALUE(!bias.defined() || (bias.dim() == 1 && bias.numel() == right.columns()),
                    "the bias must have shape [", right.columns(), "], but has ", bias.sizes());
  for (const at::Tensor& operand : {input, bias}) {
    if (!operand.defined()) continue;
    TORCH_CHECK_TYPE(operand.is_floating_point(),
                     "a quantised matmul takes floating-point tensors, but got ",
                     operand.scalar_type(), "; convert it first");
    TORCH_CHECK_VALUE(operand.device() == right.matrix.codes().device(), "the weight is on ",
                      right.matrix.codes().device(), ", but got a tensor on ", operand.device());
  }
  const std::optional<at::ScalarType> cast = dispatch::autocast_type(input.device().type());
  const at::ScalarType given = input.scalar_type();
  right.type = right.result_type = cast && given != at::kDouble ? *cast : given;
  return multiply(given == at::kFloat ? input : input.to(right.type), right, bias);
}

}  // namespace

at::Tensor linear(const at::Tensor& input, const Quantized& weight, const at::Tensor& bias) {
  return checked_matmul(input, {weight, /*is_transposed=*/true}, bias);
}

at::Tensor matmul(const at::Tensor& input, const Quantized& weight, const at::Tensor& bias) {
  return checked_matmul(input, {weight, /*is_transposed=*/false}, bias);
}

}  // namespace stoker::quant
