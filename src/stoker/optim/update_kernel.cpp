#include "stoker/optim/update_kernel.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/zeros_like.h>

#include <cmath>

#include "stoker/kernels/update.h"
#include "stoker/runtime/kernel_choice.h"

namespace stoker::optim {
namespace {

bool agrees(Isa isa) {
  using runtime::nearly_equal;
  constexpr int64_t kSize = 37;
  const at::Tensor gradient = runtime::sample({kSize});
  const at::Tensor start = runtime::sample({kSize}, 1);
  const at::Tensor weight = start.clone();
  const at::Tensor average = start.clone();
  const at::Tensor mean = at::zeros_like(start);
  const at::Tensor square = at::zeros_like(start);
  const kernels::UpdateTarget target{
      .rule = rules::AdamW{.lr = 0.5, .eps = 0.25, .weight_decay = 0},
      .size = kSize,
      .weight = mutable_floats(weight),
      .gradient = floats(gradient),
      .state = {mutable_floats(mean), mutable_floats(square)},
      .average = mutable_floats(average)};
  kernels::run(isa, kernels::FusedUpdate{{&target, 1}, 1, 0.5});

  const kernels::SumOfSquares::Tensor values{floats(gradient), kSize};
  double sum = 0;
  kernels::run(isa, kernels::SumOfSquares{{&values, 1}, &sum});
  const at::Tensor expected = start - 0.5 * gradient / (gradient.abs() + 0.25);
  return nearly_equal(weight, expected) && nearly_equal(average, (start + expected) / 2) &&
         nearly_equal(mean, 0.1 * gradient) && nearly_equal(square, 0.001 * gradient * gradient) &&
         std::abs(sum - (gradient * gradient).sum().item<double>()) < 1e-4;
}

constinit const runtime::KernelChoice kChoice("update", &agrees);

}  // namespace

std::optional<Isa> update_isa() { return kChoice.get(); }

}  // namespace stoker::optim
