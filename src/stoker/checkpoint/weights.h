#pragma once

// A model's weights alone, to and from the files that other programs use.

#include "stoker/core/model.h"
#include "stoker/core/state.h"
#include "stoker/io/file.h"

namespace stoker {

struct KeyReport {
  std::vector<std::string> missing;     ///< The model has them, and the file does not.
  std::vector<std::string> unexpected;  ///< The file has them, and the model does not.

  std::string text() const;
};

/// Reads a safetensors file, a state dict from `torch.save`, a Hugging Face folder or its index of
/// shards, a checkpoint, or the newest checkpoint of a run. No code from a file is run.
State read_weights(const Path& path);

/// Loads what `read_weights` reads, all or nothing. A wrong shape throws c10::ValueError, as does a
/// missing or unexpected key if `strict`. A key that the model ties to a given one is not missing.
KeyReport load_weights(const ModelRef& model, const Path& path, bool strict = true);

/// Writes a state dict for `torch.load` if the name ends in .pt or .ckpt, and else safetensors.
void save_weights(const ModelRef& model, const Path& path);

/// Writes the weights of a checkpoint, or its EMA's, as `save_weights` does.
void export_weights(const Path& checkpoint, const Path& path, bool ema = false);

namespace checkpoint {

/// A model's state as a part of a checkpoint.
Stateful weights_of(const ModelRef& model);

/// Loads `weights` strictly, all or nothing.
void install_weights(Stateful model, const State& weights, const std::string& source);

/// A checkpoint's weights with its EMA's averages in their place, if it has an EMA.
State averaged_weights(const Path& directory);

}  // namespace checkpoint
}  // namespace stoker
