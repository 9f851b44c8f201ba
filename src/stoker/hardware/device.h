#pragma once

#include <c10/core/Device.h>

#include <optional>

namespace stoker {

/// The device that was asked for, with its index filled in, or else the best one present.
/// Throws c10::ValueError if it is absent.
c10::Device choose_device(std::optional<c10::Device> wanted);

/// Sets up torch's support for the device, which it otherwise leaves until the first tensor.
void start_device(c10::Device device);

/// Waits until the device has finished its queued work.
void synchronize(c10::Device device);

}  // namespace stoker
