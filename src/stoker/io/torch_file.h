#pragma once

// The files of `torch.save`, for state dictionaries: tensors and plain values in dicts and lists.

#include "stoker/core/state.h"
#include "stoker/io/file.h"

namespace stoker::io {

/// By its first bytes, and not by its name.
bool looks_like_torchs(const Path& path);

/// Runs no code from the file: its pickle is read as data, and may name only torch's tensors.
/// Throws c10::ValueError, naming the file, if it is damaged or holds anything else.
///
/// If it holds a dict that has a dict under the key `only`, its other entries are left out unread.
State read_torch_file(const Path& path, std::string_view only = {});

/// Atomic and durable. `torch.load(weights_only=True)` opens the result, and ties are kept.
void write_torch_file(const Path& path, const State& state);

}  // namespace stoker::io
