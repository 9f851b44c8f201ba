#pragma once

#include <c10/core/Device.h>

#include "stoker/engine/report.h"

namespace stoker {

/// The hardware, and what Stoker would use on it with the default options.
Report system_info();

/// Which of Stoker's kernels the device gets, or why none.
std::string kernels_on(c10::Device device);

}  // namespace stoker
