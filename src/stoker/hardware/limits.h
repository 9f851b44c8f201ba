#pragma once

// What the process is allowed of the machine.

#include <cstdint>

namespace stoker {

/// The cores that the process may run on, within any CPU quota of its container. At least 1.
int64_t usable_cores();

}  // namespace stoker
