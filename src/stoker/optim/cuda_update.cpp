#include "stoker/optim/cuda_update.h"

#include <ATen/ops/empty.h>

#include <algorithm>

#include "stoker/kernels/cuda/launch.h"
#include "stoker/runtime/arrays.h"
#include "stoker/runtime/cuda.h"

namespace stoker::optim {
namespace {

namespace cuda = kernels::cuda;
using kernels::UpdateTarget;

template <class Record>
at::Tensor room_for(int64_t count, c10::Device device) {
  return at::empty({count * int64_t{sizeof(Record) / sizeof(int64_t)}},
                   at::TensorOptions(device).dtype(at::kLong));
}

cuda::Target without_rule(const UpdateTarget& target) {
  cuda::Target bare{.weight = target.weight.data,
                    .gradient = target.gradient.data,
                    .average = target.average,
                    .number = static_cast<int32_t>(target.number),
                    .weight_format = target.weight.format,
                    .gradient_format = target.gradient.format,
                    .state_format = target.state[0].format,
                    .state_is_packed = target.state_is_packed};
  std::ranges::transform(target.state, bare.state, &kernels::MutableArray::data);
  return bare;
}

template <class Rule>
void launch_alike(c10::Device device, const Rule& rule, std::span<const UpdateTarget*> targets,
                  const kernels::FusedUpdate& job, const at::Tensor& clip_result) {
  const rules::StepCount step_count = targets.front()->step_count;
  cuda::Update<Rule> update{rule.template step<cuda::ScalarMath>(step_count), step_count.steps,
                            job.gradient_scale, job.one_minus_decay};
  if (clip_result.defined())
    update.clip_result = static_cast<const cuda::ClipResult*>(clip_result.const_data_ptr());
  for (const UpdateTarget* target : targets) {
    update.list.add(without_rule(*target), target->size);
    if (!update.list.is_full() && target != targets.back()) continue;
    runtime::launch(device, {update});
    update.list.count = 0;
  }
}

}  // namespace

ClipResult ClipResult::from(const at::Tensor& on_cpu) {
  const auto& found = *static_cast<const cuda::ClipResult*>(on_cpu.const_data_ptr());
  return {found.norm,
          found.not_finite == cuda::kAllFinite ? std::nullopt : std::optional(found.not_finite)};
}

at::Tensor grad_norm_on_cuda(std::span<const at::Tensor> gradients, double gradient_scale,
                             double max_norm) {
  const c10::Device device = gradients.front().device();
  std::vector<cuda::SumOfSquares> launches;
  for (int64_t i = 0; i < std::ssize(gradients); ++i) {
    if (launches.empty() || launches.back().list.is_full()) launches.push_back({.first_number = i});
    launches.back().list.add(runtime::array_of(gradients[i]), gradients[i].numel());
  }
  int64_t count = 0;
  for (const cuda::SumOfSquares& each : launches) count += each.blocks();

  const at::Tensor room = room_for<cuda::PartialSum>(count, device);
  at::Tensor clip_result = room_for<cuda::ClipResult>(1, device);
  auto* const sums = static_cast<cuda::PartialSum*>(room.mutable_data_ptr());
  for (cuda::PartialSum* next = sums; cuda::SumOfSquares& each : launches) {
    each.sums = std::exchange(next, next + each.blocks());
    runtime::launch(device, {each});
  }
  runtime::launch(
      device, {cuda::FinishNorm{sums, count, gradient_scale, max_norm,
                                static_cast<cuda::ClipResult*>(clip_result.mutable_data_ptr())}});
  return clip_result;
}

void update_on_cuda(c10::Device device, const kernels::FusedUpdate& job,
                    const at::Tensor& clip_result) {
  // Tensors share a launch if they follow each other with the same settings and step count, as a
  // parameter group's do.
  std::vector<const UpdateTarget*> alike;
  const auto finish = [&] {
    if (alike.empty()) return;
    std::visit([&](const auto& rule) { launch_alike(device, rule, alike, job, clip_result); },
               alike.front()->rule);
    alike.clear();
  };
  for (const UpdateTarget& target : job.targets) {
    if (!alike.empty() &&
        (alike.front()->rule != target.rule || alike.front()->step_count != target.step_count))
      finish();
    alike.push_back(&target);
  }
  finish();
}

void clip_on_cuda(std::span<const at::Tensor> gradients, const at::Tensor& norm, double max_norm) {
  cuda::ClipToNorm job{floats(norm), static_cast<float>(max_norm)};
  for (const at::Tensor& gradient : gradients) {
    job.list.add(mutable_floats(gradient), gradient.numel());
    gradient.unsafeGetTensorImpl()->bump_version();
    if (!job.list.is_full() && &gradient != &gradients.back()) continue;
    runtime::launch(norm.device(), {job});
    job.list.count = 0;
  }
}

at::Tensor norm_in(const at::Tensor& clip_result) {
  return clip_result.view(at::kDouble)[offsetof(cuda::ClipResult, norm) / sizeof(double)];
}

at::Tensor allows_step(const at::Tensor& clip_result) {
  return clip_result[offsetof(cuda::ClipResult, not_finite) / sizeof(int64_t)].eq(cuda::kAllFinite);
}

}  // namespace stoker::optim
