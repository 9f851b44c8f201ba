#pragma once

#include "stoker/checkpoint/frozen.h"
#include "stoker/checkpoints.h"

namespace stoker::checkpoint {

/// A model's state as a part of a checkpoint.
Stateful weights_of(const ModelRef& model);

/// Loads `weights` strictly, all or nothing.
void install_weights(Stateful model, const State& weights, const std::string& source);

/// The first half of `load_weights`: what the file holds for `model`, without any prefix.
State weights_for(const ModelRef& model, const Path& path, const std::string& prefix);

/// The second half.
KeyReport load_weights_from(const ModelRef& model, const State& weights, const std::string& source,
                            bool strict);

/// What `export_weights` writes.
State weights_to_export(const Path& path, bool ema);

/// A checkpoint's weights with its EMA's averages in their place, if it has an EMA.
State averaged_weights(const Path& directory, const FrozenWeights& frozen = {});

}  // namespace stoker::checkpoint
