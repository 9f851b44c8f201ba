#include "stoker/optim/muon.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/addmm.h>

#include <algorithm>
#include <cmath>

#include "stoker/dispatch/scope.h"

namespace stoker::rules {
namespace {

/// Newton-Schulz iterations, in bf16 as in torch, take the singular values of `x` close to 1.
at::Tensor orthogonalised(const Muon& muon, const at::Tensor& matrix) {
  // Stoker's matmuls, since torch's are many times slower on a CPU without bf16.
  const dispatch::Scope scope(dispatch::shared({.kernels = true}));
  const dispatch::Autocast off(matrix.device().type(), std::nullopt);

  const bool is_tall = matrix.size(0) > matrix.size(1);
  at::Tensor x = (is_tall ? matrix.t() : matrix).to(at::kBFloat16);
  x.div_(x.norm().clamp_min(muon.eps));
  const auto [a, b, c] = muon.ns_coefficients;
  for (int64_t step = 0; step < muon.ns_steps; ++step) {
    const at::Tensor gram = x.mm(x.t());
    x = at::addmm(x, at::addmm(gram, gram, gram, b, c), x, a);
  }
  return is_tall ? x.t() : x;
}

double shape_factor(const std::optional<std::string>& kind, double rows, double columns) {
  if (kind == "match_rms_adamw") return 0.2 * std::sqrt(std::max(rows, columns));
  return std::sqrt(kind == "spectral_unclamped" ? rows / columns : std::max(1.0, rows / columns));
}

}  // namespace

std::optional<AdamW> Muon::delegate_for(const at::Tensor& weight) const {
  if (use_muon && weight.dim() == 2 && !weight.is_complex()) return std::nullopt;
  return AdamW{{.lr = lr, .betas = adamw_betas, .eps = adamw_eps, .weight_decay = weight_decay}};
}

std::optional<Shape> Muon::state_shape(int /*state*/, at::IntArrayRef weight) const {
  return weight.vec();
}

Direction Muon::direction(const DirectionInput& input) const {
  const at::Tensor& average = input.state[0];
  at::Tensor x = input.gradient * input.gradient_scale;
  average.lerp_(x, 1 - momentum);
  nesterov ? x.lerp_(average, momentum) : x.copy_(average);
  return {orthogonalised(*this, x),
          {1 - lr * weight_decay, lr * shape_factor(adjust_lr_fn, x.size(0), x.size(1))}};
}

}  // namespace stoker::rules
