#pragma once

#include "stoker/engine/engine.h"

namespace stoker::engine {

/// Waits for any update that a GPU is still making.
Report describe(Engine& engine);

/// Which of Stoker's kernels the device gets, or why none.
std::string kernels_on(c10::Device device);

}  // namespace stoker::engine
