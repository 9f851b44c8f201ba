#pragma once

// The ops by which a model may spell a linear layer.

#include <ATen/ops/addmm_ops.h>
#include <ATen/ops/linear_ops.h>
#include <ATen/ops/matmul_ops.h>

#include "stoker/dispatch/graph.h"
#include "stoker/ops/route.h"

namespace stoker::ops {

/// input matrix + bias as deferred logits, if the layer may be a head. The bias may be undefined.
/// `is_weight` says that `matrix` is transposed, as the weight of `linear` is. `is_before_autocast`
/// says that autocast has yet to see the operands.
Routed<at::Tensor> deferred_linear(const at::Tensor& input, const at::Tensor& matrix,
                                   bool is_weight, const at::Tensor& bias, bool is_before_autocast);

inline at::Tensor as_rows(const at::Tensor& tensor) {
  return tensor.reshape({-1, tensor.size(-1)});
}

/// The bias may be undefined.
inline bool is_usual_layer(const at::Tensor& input, const at::Tensor& weight,
                           const at::Tensor& bias) {
  return input.dim() > 0 && input.numel() > 0 && weight.dim() == 2 && weight.numel() > 0 &&
         input.size(-1) == weight.size(1) &&
         (!bias.defined() || bias.sizes() == weight.sizes().slice(0, 1));
}

/// Sends them all to `Linear(type, input, weight, bias)`, unless they may be a head and are
/// deferred. LibTorch's Linear and some Python layers are a matmul with a parameter.
template <class Place, auto Linear>
class LinearRoutes {
  static bool is_weight(const at::Tensor& matrix) {
    const at::TensorBase& base = matrix.is_view() ? matrix._base() : matrix;
    return matrix.dim() == 2 && base.requires_grad() &&
           (base.is_leaf() || dispatch::is_weight_copy(base));
  }

  static Routed<at::Tensor> matmul(at::ScalarType type, const at::Tensor& input,
                                   const at::Tensor& matrix) {
    return is_weight(matrix) ? Linear(type, input, matrix.t(), {}) : kNothingToDo;
  }

  static Routed<at::Tensor> addmm(at::ScalarType type, const at::Tensor& bias,
                                  const at::Tensor& input, const at::Tensor& matrix,
                                  const at::Scalar& beta, const at::Scalar& alpha) {
    // A frozen weight looks like any constant, but for its bias. In 16 bits that spares its cast.
    const bool is_frozen =
        is_half(type) && matrix.dim() == 2 && !matrix.requires_grad() && !matrix.is_inference();
    const bool is_layer = (is_weight(matrix) || is_frozen) && input.dim() == 2 && bias.dim() == 1 &&
                          beta.equal(1) && alpha.equal(1);
    return is_layer ? Linear(type, input, matrix.t(), bias) : kNothingToDo;
  }

  static Routed<at::Tensor> linear_head(const at::Tensor& input, const at::Tensor& weight,
                                        const Optional& bias) {
    return deferred_linear(input, weight, true, or_undefined(bias),
                           dispatch::kIsBeforeAutocast<Place>);
  }

  static Routed<at::Tensor> matmul_head(const at::Tensor& input, const at::Tensor& matrix) {
    return deferred_linear(input, matrix, false, {}, dispatch::kIsBeforeAutocast<Place>);
  }

  static Routed<at::Tensor> addmm_head(const at::Tensor& bias, const at::Tensor& input,
                                       const at::Tensor& matrix, const at::Scalar& beta,
                                       const at::Scalar& alpha) {
    if (input.dim() != 2 || !beta.equal(1) || !alpha.equal(1)) return kNothingToDo;
    return deferred_linear(input, matrix, false, bias, dispatch::kIsBeforeAutocast<Place>);
  }

  FrontRoute<at::_ops::linear, Place, Linear, &linear_head> of_linear_;
  FrontRoute<at::_ops::matmul, Place, &matmul, &matmul_head> of_matmul_;
  FrontRoute<at::_ops::addmm, Place, &addmm, &addmm_head> of_addmm_;
};

}  // namespace stoker::ops
