#include "stoker/optim/update_kernel.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/zeros_like.h>

#include <cmath>

#include "stoker/optim/cuda_update.h"
#include "stoker/optim/low_precision_state.h"
#include "stoker/optim/torch_update.h"
#include "stoker/runtime/arrays.h"
#include "stoker/runtime/cuda.h"
#include "stoker/runtime/kernel_choice.h"
#include "stoker/runtime/table_gradients.h"

namespace stoker::optim {
namespace {

using runtime::nearly_equal;
using runtime::sample;

bool agrees(Isa isa) {
  constexpr int64_t kSize = 37;
  const at::Tensor gradient = sample({kSize});
  const at::Tensor start = sample({kSize}, 1);
  const at::Tensor weight = start.clone();
  const at::Tensor average = start.clone();
  const at::Tensor mean = at::zeros_like(start);
  const at::Tensor square = at::zeros_like(start);
  const kernels::UpdateTarget target{
      .rule = rules::AdamW{{.lr = 0.5, .eps = 0.25, .weight_decay = 0}},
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

/// Two clipped steps on the GPU, beside torch's ops on the CPU. A low-precision value may round the
/// other way, which the `tolerance` allows for.
template <class Rule>
bool steps_alike(c10::Device device, const Rule& rule, at::ScalarType type, double tolerance) {
  constexpr int64_t kSize = 4096 + 259;
  ParamState torchs(sample({kSize}, 1).to(type), rule);
  ParamState ours(torchs.parameter.to(device), rule);
  const at::Tensor torchs_average = sample({kSize}, 2);
  const at::Tensor average = torchs_average.to(device);
  for (const int salt : {3, 4}) {
    const at::Tensor gradient = sample({kSize}, salt).to(type);
    const auto norm = gradient.to(at::kDouble).norm().item<double>();
    torchs.prepare_state();
    step_by_torch(torchs, rule, gradient, 0.5 * kernels::clip_factor(0.5 * norm, 16), 0);
    torchs_average.lerp_(widened(torchs.parameter), 0.25);

    const at::Tensor on_gpu = gradient.to(device);
    ours.prepare_state();
    kernels::UpdateTarget target = target_of(ours, rule, on_gpu, 0);
    target.average = mutable_floats(average);
    const at::Tensor clip_result = grad_norm_on_cuda({&on_gpu, 1}, 0.5, 16);
    update_on_cuda(device, {.targets = {&target, 1}, .one_minus_decay = 0.25}, clip_result);
    if (!(std::abs(ClipResult::from(clip_result.cpu()).norm - 0.5 * norm) <= 1e-5 * norm))
      return false;
    ours.steps = ++torchs.steps;
  }
  return widened(ours.parameter.cpu()).allclose(widened(torchs.parameter), 0, tolerance) &&
         average.cpu().allclose(torchs_average, 0, tolerance);
}

bool clips_alike(c10::Device device) {
  const at::Tensor gradient = sample({4096 + 259});
  const at::Tensor clipped = gradient.to(device);
  clip_on_cuda({&clipped, 1}, clipped.new_full({}, 8), 2);
  return nearly_equal(clipped.cpu(), gradient / 4);
}

bool agrees_on_gpu(c10::Device device) {
  const at::Tensor infinite = (sample({37}) / 0).to(device);
  constexpr rules::AdamW kAdamW{{.lr = 0.25, .eps = 0.25}};
  return ClipResult::from(grad_norm_on_cuda({&infinite, 1}).cpu()).not_finite == 0 &&
         clips_alike(device) && steps_alike(device, kAdamW, at::kFloat, 1e-5) &&
         steps_alike(device, kAdamW, at::kBFloat16, 2e-2) &&
         steps_alike(device, kAdamW, at::kHalf, 3e-3) &&
         steps_alike(device, rules::AdamW{{.lr = 0.25, .eps = 0.25, .state_bits = 8}}, at::kFloat,
                     2e-2) &&
         steps_alike(device, rules::Lion{{.lr = 0.25}}, at::kFloat, 1e-5) &&
         steps_alike(device, rules::RMSProp{{.lr = 0.25, .eps = 0.25, .momentum = 0.5}}, at::kFloat,
                     1e-5) &&
         steps_alike(device, rules::SGD{{.lr = 0.25, .momentum = 0.5}}, at::kFloat, 1e-5);
}

constinit const runtime::KernelChoice kChoice("update", &agrees);
constinit const runtime::CudaKernel kOnGpu("update", &agrees_on_gpu);

}  // namespace

std::optional<Isa> update_isa() { return kChoice.get(); }

bool suits_kernel(const at::Tensor& tensor) {
  if (!tensor.defined() || (tensor.scalar_type() != at::kFloat && !is_half(tensor))) return false;
  const bool has_kernel = tensor.is_cpu()
                              ? is_plain_cpu(tensor) && update_isa()
                              : runtime::is_plain_gpu(tensor) && kOnGpu.runs_on(tensor.device());
  return has_kernel && tensor.is_non_overlapping_and_dense();
}

kernels::UpdateTarget target_of(const ParamState& param, const kernels::Rule& rule,
                                const at::Tensor& gradient, int64_t number) {
  kernels::UpdateTarget target{rule,
                               param.step_count(),
                               number,
                               param.parameter.numel(),
                               runtime::mutable_array_of(param.parameter),
                               runtime::array_of(gradient)};
  target.state_is_packed = param.packs_state();
  target.live_blocks = runtime::TableGradients::live_blocks(gradient);
  for (int i = 0; i < rules::kMaxStates && !std::holds_alternative<rules::Descent>(rule); ++i) {
    const at::Tensor& state = param.state[i];
    target.state[i] = is_packed(state) ? kernels::MutableArray(state.mutable_data_ptr(), {})
                                       : runtime::mutable_array_of(state);
  }
  return target;
}

}  // namespace stoker::optim
