#pragma once

// Collectives that autograd can differentiate. The group must outlive the graph.

#include "stoker/distributed/comm/process_group.h"

namespace stoker::distributed {

// Among tensor-parallel ranks, which all have the one loss, a tensor that all of them have has its
// whole gradient on each.

/// The identity, with an all-reduce in backward; and the reverse.
at::Tensor copy_to_tp(const at::Tensor& whole, ProcessGroup& group);
at::Tensor all_reduce_from_tp(const at::Tensor& partial, ProcessGroup& group);

/// This rank's chunk, with an all-gather in backward; and the reverse.
at::Tensor scatter_to_tp(const at::Tensor& whole, int64_t dim, ProcessGroup& group);
at::Tensor all_gather_from_tp(const at::Tensor& shard, int64_t dim, ProcessGroup& group);

// Among ranks that each have a loss of their own, gradients add up.

/// With a reduce-scatter in backward.
at::Tensor all_gather_sequence(const at::Tensor& shard, int64_t dim, ProcessGroup& group);
at::Tensor all_to_all_rows(const at::Tensor& rows, const std::vector<int64_t>& sent,
                           const std::vector<int64_t>& received, ProcessGroup& group);

using Transform = std::function<at::Tensor(const at::Tensor&)>;

/// `forward(input)`, with `backward` as its derivative. That may return nothing, and cannot itself
/// be differentiated.
at::Tensor with_derivative(const at::Tensor& input, const Transform& forward, Transform backward);

}  // namespace stoker::distributed
