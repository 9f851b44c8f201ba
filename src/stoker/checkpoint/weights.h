#pragma once

#include "stoker/checkpoints.h"

namespace stoker::checkpoint {

/// A model's state as a part of a checkpoint.
Stateful weights_of(const ModelRef& model);

/// Loads `weights` strictly, all or nothing.
void install_weights(Stateful model, const State& weights, const std::string& source);

/// A checkpoint's weights with its EMA's averages in their place, if it has an EMA.
State averaged_weights(const Path& directory);

}  // namespace stoker::checkpoint
