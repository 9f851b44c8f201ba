#include "stoker/hardware/device.h"

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>

namespace stoker {

c10::Device choose_device(std::optional<c10::Device> wanted) {
  if (wanted && wanted->is_cpu()) return c10::kCPU;
  const std::optional<c10::DeviceType> built_for = at::accelerator::getAccelerator();
  if (!wanted && !built_for) return c10::kCPU;

  const c10::DeviceType type = wanted ? wanted->type() : built_for.value_or(c10::kCPU);
  // The count alone would not do: tracing with fake tensors leaves a pretend device behind.
  const bool present =
      type == built_for && at::globalContext().getAcceleratorHooksInterface(type).isAvailable();
  const int count = present ? at::accelerator::deviceCount() : 0;
  if (!wanted && count == 0) return c10::kCPU;
  const bool indexed = wanted && wanted->has_index();
  TORCH_CHECK_VALUE(count > (indexed ? wanted->index() : 0), "device '", wanted.value_or(type),
                    "' was asked for, but torch finds ", count,
                    " of that kind; leave device unset to take the best one present");
  return {type, indexed ? wanted->index() : at::accelerator::getDeviceIndex()};
}

void start_device(c10::Device device) {
  if (!device.is_cpu()) at::globalContext().lazyInitDevice(device.type());
}

void synchronize(c10::Device device) {
  if (!device.is_cpu()) at::accelerator::synchronizeDevice(device.index());
}

}  // namespace stoker
