#pragma once

#include "stoker/io/file.h"

namespace stoker {

/// Describes a checkpoint, a run's newest checkpoint or a file of weights, after reading all of it.
/// Throws if any checksum is wrong. With `list_tensors`, there is a line for each tensor.
std::string inspect(const Path& path, bool list_tensors = false);

}  // namespace stoker
