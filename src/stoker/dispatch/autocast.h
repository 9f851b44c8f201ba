#pragma once

#include <c10/core/DeviceType.h>
#include <c10/core/ScalarType.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <optional>

namespace stoker::dispatch {

/// Sets torch's autocast on this thread while it lives: to `type`, or off.
///
/// torch's cache of cast weights is off meanwhile. A cached cast would outlive an update, and one
/// that was made without gradients would cut its weight off from a later training pass.
/// shared_casts.h does its work.
class Autocast {
 public:
  Autocast(c10::DeviceType device, std::optional<c10::ScalarType> type);
  ~Autocast();
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;

 private:
  c10::DeviceType device_;
  std::optional<c10::ScalarType> outer_type_;  ///< Nothing if the device has no autocast.
  bool outer_enabled_ = false;
  bool outer_caches_ = false;
};

/// Turns autocast off on this thread while it lives: for every device, or for that of one key.
struct NoAutocastGuard : c10::impl::ExcludeDispatchKeyGuard {
  NoAutocastGuard() : ExcludeDispatchKeyGuard(c10::autocast_dispatch_keyset) {}
  using ExcludeDispatchKeyGuard::ExcludeDispatchKeyGuard;
};

/// What autocast casts to on this thread, if it is on.
std::optional<c10::ScalarType> autocast_type(c10::DeviceType device);

}  // namespace stoker::dispatch
