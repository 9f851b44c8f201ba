#pragma once

// The files of `torch.save`, for state dictionaries: tensors and plain values in dicts and lists.

#include "stoker/core/state.h"
#include "stoker/io/file.h"

namespace stoker::io {

/// Runs no code from the file: its pickle is read as data, and may name only torch's tensors.
/// Throws c10::ValueError, naming the file, if it is damaged or holds anything else.
State read_torch_file(const Path& path);

/// Atomic and durable. `torch.load(weights_only=True)` opens the result, and ties are kept.
void write_torch_file(const Path& path, const State& state);

}  // namespace stoker::io
