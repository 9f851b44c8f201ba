#pragma once

// Weights in the files that other programs use, and looking into checkpoints. See
// docs/checkpoints.md.

#include <compare>

#include "stoker/core/errors.h"
#include "stoker/core/model.h"
#include "stoker/core/state.h"

namespace stoker {

/// The keys that only one side had, when weights were loaded.
struct KeyReport {
  std::vector<std::string> missing;     ///< In the model, but not in the file.
  std::vector<std::string> unexpected;  ///< In the file, but not in the model.

  /// Both lists, for printing.
  std::string text() const;
};

/// Reads a safetensors file, a state dict from `torch.save`, a Lightning checkpoint, a Hugging Face
/// folder or its index of shards, a checkpoint, or the newest checkpoint of a run. No code from a
/// file is run.
State read_weights(const Path& path);

/// Loads what `read_weights` reads, all or nothing. A wrong shape throws c10::ValueError, as does a
/// missing or unexpected key if `strict`. A key that the model ties to a given one is not missing.
///
/// With a `prefix`, it takes only the keys that begin with that. In a Lightning checkpoint, it
/// finds the model's prefix by itself.
KeyReport load_weights(const ModelRef& model, const Path& path, bool strict = true,
                       const std::string& prefix = "");

/// Writes a state dict for `torch.load` if the name ends in .pt or .ckpt, and else safetensors.
void save_weights(const ModelRef& model, const Path& path);

/// Writes the weights of a checkpoint, or its EMA's, as `save_weights` does.
void export_weights(const Path& checkpoint, const Path& path, bool ema = false);

/// Describes a checkpoint, a run's newest checkpoint or a file of weights, after reading all of it.
/// Throws if any checksum is wrong. With `list_tensors`, there is a line for each tensor.
std::string inspect(const Path& path, bool list_tensors = false);

namespace checkpoint {

/// A point in a run. Checkpoints are ordered by it, and never by their files' times.
struct Place {
  int64_t updates = 0;  ///< Optimizer updates so far.
  int64_t batches = 0;  ///< Micro-batches since the last update.

  /// Orders by updates, and then by batches.
  auto operator<=>(const Place&) const = default;
};

}  // namespace checkpoint
}  // namespace stoker
