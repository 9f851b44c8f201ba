#include "stoker/hardware/device.h"

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <dlfcn.h>

#include <filesystem>

namespace stoker {
namespace {

/// torch sees GPUs only if its CUDA library is loaded before it first looks. That library is large
/// and may be absent, so a C++ program gets it here, where there is a driver, and not by linking.
[[maybe_unused]] const bool kHasLoadedTorchCuda = [] {
  Dl_info torch{};
  if (!dlopen("libcuda.so.1", RTLD_LAZY) ||
      dladdr(reinterpret_cast<void*>(&at::globalContext), &torch) == 0)
    return false;
  const auto library = std::filesystem::path(torch.dli_fname).replace_filename("libtorch_cuda.so");
  return dlopen(library.c_str(), RTLD_LAZY) != nullptr;
}();

void (*hosts_start)(c10::Device) = nullptr;

}  // namespace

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
  if (device.is_cpu()) return;
  if (hosts_start) hosts_start(device);
  at::globalContext().lazyInitDevice(device.type());
}

void before_starting_devices(void (*start)(c10::Device)) { hosts_start = start; }

void synchronize(c10::Device device) {
  if (!device.is_cpu()) at::accelerator::synchronizeDevice(device.index());
}

void synchronize_all() {
  const c10::Device best = choose_device(std::nullopt);
  if (best.is_cpu()) return;
  const auto& hooks = at::globalContext().getAcceleratorHooksInterface(best.type());
  for (c10::DeviceIndex index = 0; index < at::accelerator::deviceCount(); ++index) {
    if (hooks.hasPrimaryContext(index)) synchronize({best.type(), index});
  }
}

c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

}  // namespace stoker
