#pragma once

#include <c10/core/Device.h>
#include <c10/core/Stream.h>

#include <optional>

namespace stoker {

/// The device that was asked for, with its index filled in, or else the best one present.
/// Throws c10::ValueError if it is absent.
c10::Device choose_device(std::optional<c10::Device> wanted);

/// Sets up torch's support for the device, which it otherwise leaves until the first tensor.
void start_device(c10::Device device);

/// Has `start_device` call `start` first, for a host that has more of its own to set up.
void before_starting_devices(void (*start)(c10::Device));

/// Waits until the device has finished its queued work.
void synchronize(c10::Device device);

/// The same for every device that this process has used.
void synchronize_all();

c10::Stream current_stream(c10::Device device);

/// Whether the device copies from pinned memory beside its other work.
inline bool has_copy_streams(c10::Device device) {
  return device.is_cuda() || device.is_xpu() || device.is_privateuseone();
}

}  // namespace stoker
