#pragma once

#include <c10/core/Device.h>

#include "stoker/core/options.h"
#include "stoker/hardware.h"

namespace stoker::memory {

/// Throws c10::ValueError, naming the option, unless `value` is None, a number of bytes, or text
/// such as "6GiB", "1.5 GB" or "80%".
void check_budget(std::string_view name, const OptionValue& value);

/// The budget in bytes, or nothing for None. A percentage is of the device's whole memory, which on
/// the CPU is the RAM within any container's limit. If it `is_capped`, no budget comes to more.
std::optional<int64_t> budget_bytes(std::string_view name, const OptionValue& value,
                                    c10::Device device, bool is_capped = true);

/// For messages.
inline std::string in_units(int64_t bytes) { return format_bytes(static_cast<double>(bytes)); }

/// Rounded up, in a form that is itself a budget: "412MiB".
std::string as_budget(int64_t bytes);

}  // namespace stoker::memory
