#pragma once

// Q8_0 and NF4 tensors, matmuls with them, and layers whose frozen weights are quantised.

#include <ATen/core/Tensor.h>
#include <torch/nn/cloneable.h>
#include <torch/nn/options/linear.h>
#include <torch/nn/pimpl.h>

#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "stoker/core/state.h"

namespace stoker::quant {

/// The block formats: ggml's Q8_0, and bitsandbytes' NF4 without double quantisation.
enum class Format : std::uint8_t { q8_0, nf4 };

/// The format "q8_0" or "nf4", in any letter case. Throws c10::ValueError for any other name.
Format format_named(std::string_view name);

/// What `format_named` reads.
std::string_view name_of(Format format);

/// A tensor as codes, and a scale for each block of them in row-major order.
///
///     Format  Block  Codes                              Scales
///     q8_0    32     int8, in the tensor's shape        fp16
///     nf4     64     uint8, with the last size halved   fp32
///
/// NF4 rows of odd length do not end on a byte. Their codes and scales are both single columns,
/// which tells them from codes that have the tensor's shape.
class Quantized {
 public:
  /// Throws unless the codes and scales are those of a tensor of this shape. Without a `shape`,
  /// it is read from the codes.
  Quantized(Format format, const at::Tensor& codes, const at::Tensor& scales,
            at::OptionalIntArrayRef shape = {});

  /// Its format.
  Format format() const { return format_; }

  /// The packed values.
  const at::Tensor& codes() const { return codes_; }

  /// The scale of each block.
  const at::Tensor& scales() const { return scales_; }

  /// The shape of the tensor that it stands for.
  at::IntArrayRef shape() const { return shape_; }

  /// The tensor that it stands for.
  at::Tensor dequantize(at::ScalarType type = at::kFloat) const;

  /// Dequantises `size` values in row-major order, from number `first` on.
  at::Tensor dequantize_range(int64_t first, int64_t size, at::ScalarType type) const;

 private:
  Format format_;
  at::Tensor codes_;
  at::Tensor scales_;
  std::vector<int64_t> shape_;
};

/// Quantises a floating-point tensor of any shape, on any device. A block comes back not finite if
/// it holds such a value, or in Q8_0 one beyond 8.3e6, whose scale fp16 cannot hold.
Quantized quantize(const at::Tensor& tensor, Format format);

/// The values that `tensor` has once quantised, with the gradient of the identity: the
/// straight-through estimator.
at::Tensor straight_through(const at::Tensor& tensor, Format format);

/// The two tensors of a Quantized.
using CodesAndScales = std::pair<at::Tensor, at::Tensor>;

/// int8 codes in the tensor's shape, and an fp16 scale for each 32 of them.
inline CodesAndScales quantize_row_q8_0(const at::Tensor& tensor) {
  const Quantized result = quantize(tensor, Format::q8_0);
  return {result.codes(), result.scales()};
}

/// Two codes to a byte, and an fp32 scale for each 64 of them.
inline CodesAndScales quantize_row_nf4(const at::Tensor& tensor) {
  const Quantized result = quantize(tensor, Format::nf4);
  return {result.codes(), result.scales()};
}

/// The reverse of `quantize_row_q8_0`, in fp32.
inline at::Tensor dequantize_row_q8_0(const at::Tensor& codes, const at::Tensor& scales,
                                      at::OptionalIntArrayRef shape = {}) {
  return Quantized(Format::q8_0, codes, scales, shape).dequantize();
}

/// The reverse of `quantize_row_nf4`, in fp32. Give the `shape` if its last size is odd.
inline at::Tensor dequantize_row_nf4(const at::Tensor& codes, const at::Tensor& scales,
                                     at::OptionalIntArrayRef shape = {}) {
  return Quantized(Format::nf4, codes, scales, shape).dequantize();
}

/// Computes `input weight^T + bias`, as torch's `linear`. Neither it nor its backward pass makes a
/// dequantised copy of the weight. The result has the input's type, or autocast's.
at::Tensor linear(const at::Tensor& input, const Quantized& weight, const at::Tensor& bias = {});

/// Computes `input weight + bias` in the same way.
at::Tensor matmul(const at::Tensor& input, const Quantized& weight, const at::Tensor& bias = {});

/// A linear layer whose weight `quantize_frozen` can replace. `Linear` is its module holder.
/// LibTorch's own cannot be converted, since a model calls it by its type.
class LinearImpl : public torch::nn::Cloneable<LinearImpl> {
 public:
  /// Makes an ordinary layer with a bias, as torch::nn::Linear does.
  LinearImpl(int64_t in_features, int64_t out_features)
      : LinearImpl(torch::nn::LinearOptions(in_features, out_features)) {}

  /// The same from LibTorch's options.
  explicit LinearImpl(const torch::nn::LinearOptions& options);

  /// Applies the layer, with its weight quantised or not.
  at::Tensor forward(const at::Tensor& input);

  /// The quantised weight. Nothing before `quantize_frozen`.
  std::optional<Quantized> quantized_weight() const;

  /// @cond internal
  /// Takes the buffers that `quantize_frozen` has made in place of the weight, unless it has some.
  void replace_weight(Format format, const NamedTensors& buffers);

  void reset() override;

  // LibTorch would cast the integer buffers too.
  void to(at::Device device, at::ScalarType type, bool non_blocking = false) override;
  void to(at::ScalarType type, bool non_blocking = false) override;
  using Cloneable::to;
  /// @endcond

  torch::nn::LinearOptions options;  ///< The sizes, and whether it has a bias.
  at::Tensor weight;                 ///< Undefined once it is quantised.
  at::Tensor bias;                   ///< Never quantised.

 private:
  Format format_ = Format::nf4;
  NamedTensors packed_;
};

TORCH_MODULE(Linear);

/// Quantises, in place, each `Linear` whose weight needs no gradient and is not tied to another
/// kind of module's. `format` is "nf4" or "q8_0", and `skip` names modules to leave alone. Throws,
/// and changes nothing, if there is no such layer, or if a frozen torch::nn::Linear is not skipped.
void quantize_frozen(torch::nn::Module& model, std::string_view format,
                     const std::vector<std::string>& skip = {});

}  // namespace stoker::quant
