#pragma once

// The lines that several reports share.

#include <c10/core/Device.h>

#include <string>

namespace stoker::engine {

/// Which of Stoker's kernels the device gets, or why none.
std::string kernels_on(c10::Device device);

std::string pool_state();

}  // namespace stoker::engine
