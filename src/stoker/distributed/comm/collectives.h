#pragma once

// Collectives that autograd can differentiate. The group must outlive the graph.

#include "stoker/distributed/comm/process_group.h"

namespace stoker::distributed {

// Among tensor-parallel ranks, which all have the one loss, a tensor that all of them have has its
// whole gradient on each.

/// Hands a tensor that all have to work that each does a part of.
at::Tensor fan_out(const at::Tensor& whole, ProcessGroup& group);
at::Tensor sum_up(const at::Tensor& part, ProcessGroup& group);
at::Tensor split_up(const at::Tensor& whole, int64_t dim, ProcessGroup& group);
at::Tensor join_up(const at::Tensor& part, int64_t dim, ProcessGroup& group);

// Among ranks that each have a loss of their own, gradients add up.

at::Tensor gather_shared(const at::Tensor& part, int64_t dim, ProcessGroup& group);
at::Tensor send_rows(const at::Tensor& rows, const std::vector<int64_t>& sent,
                     const std::vector<int64_t>& received, ProcessGroup& group);

using Transform = std::function<at::Tensor(const at::Tensor&)>;

/// `forward(input)`, with `backward` as its derivative. That may return nothing, and cannot itself
/// be differentiated.
at::Tensor with_derivative(const at::Tensor& input, const Transform& forward, Transform backward);

}  // namespace stoker::distributed
