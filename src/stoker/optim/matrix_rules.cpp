#include "stoker/optim/matrix_rules.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/mul.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "stoker/dispatch/scope.h"
#include "stoker/optim/norm.h"

namespace stoker::rules {
namespace {

double root_mean_square(const at::Tensor& tensor) {
  return optim::global_norm({&tensor, 1}) / std::sqrt(tensor.numel());
}

/// Newton-Schulz iterations, in bf16 as in torch, take the singular values close to 1.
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

std::optional<Shape> Adafactor::state_shape(int state, at::IntArrayRef weight) const {
  const bool factored = weight.size() > 1;
  if (factored == (state == 2)) return std::nullopt;
  Shape shape = weight.vec();
  if (factored) shape[shape.size() - 1 - state] = 1;
  return shape;
}

Direction Adafactor::direction(const DirectionInput& input) const {
  const at::Tensor& g = input.gradient;
  const auto count = static_cast<double>(input.steps + 1);
  const double floor =
      eps[0].value_or(g.scalar_type() == at::kDouble ? std::numeric_limits<double>::epsilon()
                                                     : std::numeric_limits<float>::epsilon());
  const auto track = [&](const at::Tensor& average, const at::Tensor& sum, int64_t terms) {
    const double share = std::pow(count, beta2_decay);
    average.mul_(1 - share).add_(sum, share / static_cast<double>(terms));
  };

  // One buffer holds the squares, then the variance, then the direction. The scale comes first, as
  // the square of a gradient that has yet to be clipped may overflow.
  const double scale = input.gradient_scale;
  at::Tensor buffer = scale == 1 ? g * g : (g * scale).square_();
  const auto& [rows, columns, variance] = input.state;
  if (variance.defined()) {
    track(variance, buffer, 1);
    buffer.copy_(variance);
  } else {
    track(rows, buffer.sum(-1, /*keepdim=*/true), g.size(-1));
    track(columns, buffer.sum(-2, /*keepdim=*/true), g.size(-2));
    at::mul_out(buffer, rows / rows.mean(-2, /*keepdim=*/true).clamp_min_(floor), columns);
  }
  buffer.clamp_min_(floor * floor).rsqrt_();
  if (scale != 1) buffer.mul_(scale);
  buffer.mul_(g);

  const double size = std::max(eps[1].value_or(0), root_mean_square(input.weight)) *
                      std::min(lr, 1 / std::sqrt(count)) /
                      std::max(1.0, root_mean_square(buffer) / d);
  return {buffer, {1 - lr * weight_decay, maximize ? -size : size}};
}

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
