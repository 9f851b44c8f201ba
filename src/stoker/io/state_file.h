#pragma once

// One State in one file.

#include "stoker/core/state.h"
#include "stoker/io/file.h"

namespace stoker::io {

/// Atomic and durable. A name that ends in .pt or .ckpt, in any letter case, gets the format of
/// `torch.save`. Any other gets safetensors, with whatever is not a flat dict of tensors described
/// in its metadata.
void write_state_file(const Path& path, const State& state);

/// Reads either format, whatever the name's ending. A tied tensor comes under each of its names.
State read_state_file(const Path& path);

}  // namespace stoker::io
