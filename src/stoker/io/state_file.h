#pragma once

// A State as JSON and tensors, and in one file.

#include "stoker/core/json.h"
#include "stoker/core/state.h"
#include "stoker/io/safetensors.h"

namespace stoker::io {

/// A State, parted into what JSON holds and what safetensors does. docs/formats.md has the
/// format.
struct EncodedState {
  Json structure;
  NamedTensors tensors;  ///< Named by their paths. They are the State's own, and not copies.
  Metadata ties;         ///< Each further name of a tied tensor, with the one it is stored under.
};

/// Throws c10::ValueError, with its path, for an entry that could not be read back.
EncodedState encode(const State& state);

/// Throws c10::ValueError if `structure` is not one that `encode` makes of `tensors`.
State decode(const Json& structure, const NamedTensors& tensors);

/// Marked as torch's, with the ties as the safetensors package records them.
SafetensorsImage image_of(const EncodedState& encoded);

/// Atomic and durable. A name that ends in .pt or .ckpt, in any letter case, gets the format of
/// `torch.save`. Any other gets safetensors, with whatever is not a flat dict of tensors described
/// in its metadata.
void write_state_file(const Path& path, const State& state);

/// Reads either format, whatever the name's ending. A tied tensor comes under each of its names.
State read_state_file(const Path& path);

}  // namespace stoker::io
