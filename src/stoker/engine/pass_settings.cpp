#include "stoker/engine/pass_settings.h"

#include <algorithm>

#include "stoker/core/span.h"
#include "stoker/data/host_to_device.h"
#include "stoker/dispatch/route_registry.h"
#include "stoker/precision.h"
#include "stoker/runtime/cuda.h"

namespace stoker::engine {

dispatch::ScopeSettings scope_settings_for(const AcceleratorConfig& config,
                                           const Precision& precision, at::Device device) {
  return {.kernels = config.kernels && device.is_cpu(),
          .cuda_kernels = config.kernels && !runtime::why_no_cuda_kernels(device),
          .channels_last =
              config.channels_last && (device.is_cpu() || runtime::cuda_capability(device)),
          .device = device.type(),
          .autocast = precision.autocast,
          .fp8 = precision.fp8,
          .tally = std::make_shared<dispatch::OpTally>(),
          .recomputed_blocks =
              config.gradient_checkpointing ? std::make_shared<std::atomic<int64_t>>() : nullptr};
}

dispatch::GpuSettings gpu_settings_for(const AcceleratorConfig& config) {
  // cuDNN's trials take whatever memory is free.
  const bool may_tune = !config.deterministic && !has_budget(config);
  std::optional<bool> tf32 = config.tf32;
  if (!tf32 && Precision::asks_for_speed(config.dtype)) tf32 = true;
  return {tf32, config.cudnn_benchmark && may_tune, config.deterministic};
}

bool rounds_to_tf32(const AcceleratorConfig& config, const Model& model) {
  if (const std::optional<bool> tf32 = gpu_settings_for(config).tf32) return *tf32;
  const auto is_filter = [](const auto& named) { return named.second.dim() > 2; };
  return dispatch::has_tf32_matmuls() ||
         (dispatch::has_tf32_convolutions() && std::ranges::any_of(model.parameters(), is_filter));
}

dispatch::AppliedGpuSettings apply_gpu_settings(const AcceleratorConfig& config,
                                                at::Device device) {
  const dispatch::GpuSettings settings = gpu_settings_for(config);
  return dispatch::AppliedGpuSettings(device.is_cpu() ? nullptr : &settings);
}

Tree prepared(const Tree& batch, at::Device device, const Precision& precision) {
  const Tree moved = data::HostToDeviceCopy(batch, device).batch();
  return precision.inputs ? tree::tree_cast(moved, *precision.inputs) : moved;
}

Outcome outcome_of(const Forward& forward, const Tree& batch, const Precision& precision) {
  const Span in_trace(phase::kForward);
  const DefaultCount count(batch);
  const Tree output = forward(batch);
  const Loss loss = loss_from(output, count);
  loss.validate();
  return {loss, output.map([&](const at::Tensor& tensor) {
            return precision.cast_output(tensor.requires_grad() ? tensor.detach() : tensor);
          })};
}

}  // namespace stoker::engine
