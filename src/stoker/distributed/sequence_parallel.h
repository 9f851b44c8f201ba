#pragma once

#include <ATen/core/stack.h>

#include "stoker/core/tree.h"
#include "stoker/distributed/comm/process_group.h"

namespace stoker::distributed {

/// In a forward function, this rank's part along `dim` of each tensor that has that dimension. From
/// here on in the pass, attention takes its inputs to be such parts, and attends over the whole
/// sequence. Without "sp" in the mesh, it is the tree itself.
Tree shard_sequence(const Tree& tree, int64_t dim = 1);

/// `scaled_dot_product_attention` of this rank's queries. With `has_parts`, the arguments hold its
/// part of the sequence and so does the result; else both hold all of it.
at::Tensor attend_across(std::span<const c10::IValue> arguments, bool has_parts,
                         ProcessGroup& group);

}  // namespace stoker::distributed
