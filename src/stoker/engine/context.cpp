#include "stoker/engine/context.h"

#include <ATen/DeviceAccelerator.h>

#include <algorithm>
#include <unordered_set>

#include "stoker/core/random.h"
#include "stoker/distributed/comm/world.h"
#include "stoker/hardware/device.h"
#include "stoker/optim/averages.h"
#include "stoker/runtime/kernel_choice.h"

namespace stoker::engine {
namespace {

/// In fp16, squared gradients and a usual epsilon are zero, and a step would divide by that.
void check_can_step_fp16(const Optimizer& optimizer, const Precision& precision) {
  const bool has_fp16 =
      precision.weights ? precision.weights == at::kHalf
                        : std::ranges::any_of(optimizer.parameters(), [](const at::Tensor& weight) {
                            return weight.requires_grad() && weight.scalar_type() == at::kHalf;
                          });
  TORCH_CHECK_VALUE(
      !has_fp16 || optimizer.is_stokers() || optimizer.name() == "SGD", optimizer.name(),
      " would keep its state in fp16, as the weights are, which is too narrow; use one "
      "of Stoker's optimizers, or keep the weights in fp32 and set dtype='fp16'");
}

void check_interval(const SchedulerRef& scheduler, const AcceleratorConfig& config) {
  TORCH_CHECK_VALUE(!scheduler || config.scheduler_interval || !scheduler->usually_counts_epochs(),
                    scheduler->name(),
                    " usually counts epochs, but may count updates; set "
                    "scheduler_interval to 'epoch' or to 'update'");
}

std::vector<at::Tensor> weights_of(EMA& ema) {
  std::vector<at::Tensor> weights;
  for (const auto& entry : ema.averages().entries_to_update()) weights.push_back(entry.weight);
  return weights;
}

/// Unless a device is named outright, each rank of a machine takes its own.
at::Device device_for(const AcceleratorConfig& config, std::optional<at::Device> wanted) {
  const at::Device device = choose_device(wanted);
  const bool is_named = wanted && wanted->has_index();
  if (device.is_cpu() || mesh_of_job(config).ranks() == 1) return device;
  const auto index =
      static_cast<c10::DeviceIndex>(distributed::local_rank().value_or(device.index()));
  const at::Device own = is_named ? device : choose_device(at::Device(device.type(), index));
  at::accelerator::setDeviceIndex(own.index());
  return own;
}

}  // namespace

Context::Context(ModelRef model, OptimizerRef optimizer, AcceleratorConfig config,
                 Attachments attachments)
    : model(std::move(model)),
      optimizer(std::move(optimizer)),
      config(std::move(config)),
      attachments(std::move(attachments)),
      device(device_for(this->config, this->attachments.device)),
      stopwatch(std::make_shared<profile::Stopwatch>(!device.is_cpu())) {
  choose_and_check();
}

void Context::choose_and_check() {
  config.validate();
  check_interval(attachments.scheduler, config);
  start_device(device);
  runtime::fastest_isa();  // A bad STOKER_CPU is refused here, and not in the middle of a step.
  precision = Precision::choose(config.dtype, *model, device);
  if (rounds_to_tf32(config, *model)) precision.allow_tf32(device);
  compilation = Compilation::choose(config, precision, device, attachments.obstacle_to_compiling);
  check_belongs(optimizer->parameters(), "optimizer");
  check_can_step_fp16(*optimizer, precision);
  if (attachments.ema) check_belongs(weights_of(*attachments.ema), "EMA");

  dispatch::ScopeSettings settings = scope_settings_for(config, precision, device);
  // Compiled code reads memory by itself, and chooses its own layouts.
  settings.channels_last = settings.channels_last && !compilation.is_on;
  scope = std::make_shared<dispatch::ScopeSettings>(std::move(settings));
}

memory::TrainState Context::train_state() const {
  return {model, optimizer, attachments.ema, device, attachments.host, config.fused_optimizer};
}

Stateful Context::generators() const { return global_generators(device, attachments.host); }

at::Tensor Context::as_output(const at::Tensor& tensor) const {
  return precision.output ? precision.cast_output(tensor) : widened(tensor);
}

void Context::check_belongs(const std::vector<at::Tensor>& held, const char* holder) const {
  const NamedTensors parameters = model->parameters();
  std::unordered_set<const c10::TensorImpl*> models;
  for (const auto& named : parameters) models.insert(named.second.unsafeGetTensorImpl());
  const bool any = std::ranges::any_of(held, [&](const at::Tensor& tensor) {
    return models.contains(tensor.unsafeGetTensorImpl());
  });
  TORCH_CHECK_VALUE(any, "the ", holder, " was built on another model: none of its ", held.size(),
                    " parameters is among this model's ", parameters.size(),
                    "; build it from this model, after any copying or replacing of layers");
}

}  // namespace stoker::engine
