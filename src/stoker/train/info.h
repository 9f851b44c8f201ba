#pragma once

#include "stoker/train/report.h"

namespace stoker {

/// The hardware, and what Stoker would use on it with the default options.
Report system_info();

}  // namespace stoker
