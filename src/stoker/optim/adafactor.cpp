#include "stoker/optim/adafactor.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/mul.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "stoker/optim/norm.h"

namespace stoker::rules {
namespace {

double root_mean_square(const at::Tensor& tensor) {
  return optim::global_norm({&tensor, 1}) / std::sqrt(tensor.numel());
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

}  // namespace stoker::rules
