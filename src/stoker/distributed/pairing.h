#pragma once

#include "stoker/distributed/mesh_mode.h"
#include "stoker/memory/train_state.h"

namespace stoker::distributed {

/// Finds the tensor-parallel layers that can be paired, and keeps the pairs only if the loss and
/// the gradients are then the same. Code between two layers may mix their features, or count heads
/// in a way that a part of them breaks. It leaves no trace, and returns what to report.
std::string pair_layers(MeshMode& mode, const memory::TrainState& train_state,
                        c10::function_ref<at::Tensor()> loss_of_batch, double tolerance);

}  // namespace stoker::distributed
