#include "stoker/dispatch/autocast.h"

#include <ATen/autocast_mode.h>

namespace stoker::dispatch {

namespace autocast = at::autocast;

Autocast::Autocast(c10::DeviceType device, std::optional<c10::ScalarType> type) : device_(device) {
  if (!autocast::is_autocast_available(device)) {
    TORCH_CHECK_VALUE(!type, "torch has no mixed precision on ", device, "; use dtype='fp32'");
    return;
  }
  outer_type_ = autocast::get_autocast_dtype(device);
  outer_enabled_ = autocast::is_autocast_enabled(device);
  outer_caches_ = autocast::is_autocast_cache_enabled();
  autocast::set_autocast_enabled(device, type.has_value());
  if (type) autocast::set_autocast_dtype(device, *type);
  autocast::set_autocast_cache_enabled(false);
}

Autocast::~Autocast() {
  if (!outer_type_) return;
  autocast::set_autocast_dtype(device_, *outer_type_);
  autocast::set_autocast_enabled(device_, outer_enabled_);
  autocast::set_autocast_cache_enabled(outer_caches_);
}

std::optional<c10::ScalarType> autocast_type(c10::DeviceType device) {
  if (!autocast::is_autocast_available(device) || !autocast::is_autocast_enabled(device)) {
    return std::nullopt;
  }
  return autocast::get_autocast_dtype(device);
}

}  // namespace stoker::dispatch
