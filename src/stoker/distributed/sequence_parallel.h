#pragma once

#include <ATen/core/stack.h>

#include "stoker/distributed/comm/process_group.h"

namespace stoker::distributed {

/// `scaled_dot_product_attention` of this rank's queries. With `is_sharded`, the arguments hold its
/// shard of the sequence and so does the result; else both hold all of it.
at::Tensor attend_across(std::span<const c10::IValue> arguments, bool is_sharded,
                         ProcessGroup& group);

}  // namespace stoker::distributed
