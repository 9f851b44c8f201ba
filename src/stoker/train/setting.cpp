#include "stoker/train/setting.h"

#include "stoker/precision/casts.h"
#include "stoker/runtime/routes.h"

namespace stoker {

runtime::ScopeSettings scope_settings_for(const AcceleratorConfig& config,
                                          const Precision& precision, at::Device device) {
  return {.kernels = config.kernels && device.is_cpu(),
          .channels_last = config.channels_last && device.is_cpu(),
          .device = device.type(),
          .autocast = precision.autocast,
          .fp8 = precision.fp8,
          .tally = std::make_shared<runtime::OpTally>(),
          .recomputed_blocks =
              config.gradient_checkpointing ? std::make_shared<std::atomic<int64_t>>() : nullptr};
}

Tree prepared(const Tree& batch, at::Device device, const Precision& precision) {
  const Tree moved = batch.map([&](const at::Tensor& tensor) {
    // Only a copy from the host is sure to be complete before the device reads it.
    return tensor.device() == device ? tensor : tensor.to(device, /*non_blocking=*/tensor.is_cpu());
  });
  return precision.inputs ? cast_floats(moved, *precision.inputs) : moved;
}

Outcome outcome_of(const Forward& forward, const Tree& batch, const Precision& precision) {
  const Tree output = forward(batch);
  const Loss loss = loss_from(output, batch);
  loss.validate();
  return {loss, output.map([&](const at::Tensor& tensor) {
            return precision.cast_output(tensor.detach());
          })};
}

}  // namespace stoker
