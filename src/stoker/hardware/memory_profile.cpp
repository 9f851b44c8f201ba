#include <ATen/DeviceAccelerator.h>
#include <ATen/detail/MPSHooksInterface.h>

#include "stoker/core/text.h"
#include "stoker/hardware.h"
#include "stoker/hardware/device.h"
#include "stoker/hardware/limits.h"

namespace stoker {
namespace {

std::string in_units(int64_t bytes) { return format_bytes(static_cast<double>(bytes)); }

}  // namespace

DeviceMemory memory_of(c10::Device device) {
  device = choose_device(device);
  if (device.is_cpu()) {
    const Limits limits = Limits::read();
    return {device, limits.container_bytes.value_or(limits.ram_bytes), limits.available_bytes};
  }
  if (device.is_mps()) {
    const auto& hooks = at::detail::getMPSHooks();
    const auto total = static_cast<int64_t>(hooks.getRecommendedMaxMemory());
    return {device, total, total - static_cast<int64_t>(hooks.getDriverAllocatedMemory())};
  }
  start_device(device);
  const auto [free, total] = at::accelerator::getMemoryInfo(device.index());
  return {device, static_cast<int64_t>(total), static_cast<int64_t>(free)};
}

MemoryProfile detect_memory() {
  const Limits limits = Limits::read();
  MemoryProfile profile{limits.ram_bytes, limits.available_bytes, limits.container_bytes,
                        usable_cores()};
  if (const c10::Device best = choose_device(std::nullopt); !best.is_cpu())
    profile.device = memory_of(best);
  return profile;
}

std::string MemoryProfile::text() const {
  std::string text = c10::str("RAM: ", in_units(ram_bytes), ", of which ",
                              in_units(available_ram_bytes), " available\nContainer limit: ",
                              container_limit_bytes ? in_units(*container_limit_bytes) : "none",
                              "\nUsable cores: ", cores);
  if (!device) return text + "\nVRAM: none";
  return text + c10::str("\nVRAM of ", device->device, ": ", in_units(device->total_bytes),
                         ", of which ", in_units(device->free_bytes), " free");
}

}  // namespace stoker
