// On a CPU, torch's threads race to add the terms of `index_put_(accumulate=True)`, so that a run
// would not repeat. In a scope they are added in order: by the kernel, or else by one thread.

#include "stoker/ops/sum_by_index.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/_index_put_impl_ops.h>
#include <ATen/ops/aminmax.h>

#include <utility>

#include "stoker/core/single_thread.h"
#include "stoker/kernels/sum_by_index.h"
#include "stoker/kernels/threads.h"
#include "stoker/ops/route.h"

namespace stoker::ops {
namespace {

using IndexPut = at::_ops::_index_put_impl_;
using IndexList = c10::List<std::optional<at::Tensor>>;

bool sum_by_index_agrees(Isa isa) {
  const at::Tensor indices = runtime::sample({90}).add_(1).mul_(140).to(at::kLong);
  const at::Tensor values = runtime::sample({90, 83}, 1);
  const at::Tensor table = runtime::sample({300, 83}, 2);
  const at::Tensor expected = table.index_add(0, indices, values);
  sum_by_index(isa, {indices, values}, table);
  return runtime::nearly_equal(table, expected);
}

constinit const runtime::KernelChoice kSumByIndexChoice("sum by index", &sum_by_index_agrees);

/// One index for the leading dimensions taken as one. Undefined for any other kind of indexing,
/// and for a call that torch will refuse.
at::Tensor flat_index(const at::Tensor& table, const IndexList& indices) {
  if (std::cmp_greater(indices.size(), table.dim())) return {};
  at::Tensor flat;
  for (size_t dim = 0; dim < indices.size(); ++dim) {
    const at::Tensor index = or_undefined(indices[dim]);
    const int64_t size = table.size(dim);
    if (!is_plain_cpu(index) || index.scalar_type() != at::kLong || !are_in_range(index, size) ||
        (dim > 0 && !at::are_expandable(flat.sizes(), index.sizes()))) {
      return {};
    }
    flat = dim == 0 ? index : index.remainder(size).add(flat, size);
  }
  return flat;
}

bool put_by_kernel(const at::Tensor& table, const IndexList& indices, const at::Tensor& values) {
  if (!plain_floats(table, values) || !table.is_contiguous() || table.numel() == 0 ||
      values.numel() < kernels::kElementsPerTask || table.is_alias_of(values)) {
    return false;
  }
  const at::Tensor flat = flat_index(table, indices);
  if (!flat.defined() || flat.numel() == 0) return false;
  const at::IntArrayRef row_shape = table.sizes().slice(indices.size());
  const int64_t width = c10::multiply_integers(row_shape);
  c10::DimVector shape(flat.sizes());
  shape.append(row_shape.begin(), row_shape.end());
  const std::optional<Isa> isa = sum_by_index_isa(flat.numel(), table.numel() / width);
  if (!isa || !at::is_expandable_to(values.sizes(), shape)) return false;
  sum_by_index(*isa, {flat, values.expand(shape).reshape({-1, width})}, table);
  return true;
}

at::Tensor& put_in_one_order(c10::DispatchKeySet keys, at::Tensor& table, const IndexList& indices,
                             const at::Tensor& values, bool accumulates, bool unsafe) {
  std::optional<SingleThreadGuard> alone;
  const dispatch::ScopeSettings* scope = dispatch::current_scope();
  if (accumulates && table.is_cpu() && scope) {
    if (scope->kernels && !dispatch::is_jit_tracing() && put_by_kernel(table, indices, values)) {
      return table;
    }
    alone.emplace();
  }
  return IndexPut::redispatch(keys & dispatch::kBackends, table, indices, values, accumulates,
                              unsafe);
}

const RawRoute<IndexPut, &put_in_one_order> kSumByIndex;

}  // namespace

std::optional<Isa> sum_by_index_isa(int64_t terms, int64_t rows) {
  if (!std::in_range<uint32_t>(std::max(terms, rows))) return std::nullopt;
  return kSumByIndexChoice.get();
}

bool are_in_range(const at::Tensor& indices, int64_t rows) {
  if (indices.numel() == 0) return true;
  const auto [least, most] = at::aminmax(indices);
  return least.item<int64_t>() >= -rows && most.item<int64_t>() < rows;
}

void sum_by_index(Isa isa, const IndexedTerms& terms, const at::Tensor& table,
                  uint8_t* live_blocks) {
  const at::Tensor indices = terms.indices.to(at::kLong).contiguous();
  const at::Tensor values = terms.values.stride(1) == 1 ? terms.values : terms.values.contiguous();
  const at::Tensor weights = terms.weights.defined() ? terms.weights.contiguous() : at::Tensor();
  kernels::run(isa, kernels::SumByIndex{.terms = indices.numel(),
                                        .indices = indices.const_data_ptr<int64_t>(),
                                        .sources = terms.sources.defined()
                                                       ? terms.sources.const_data_ptr<int64_t>()
                                                       : nullptr,
                                        .weights = floats(weights),
                                        .values = floats(values),
                                        .value_stride = values.stride(0),
                                        .padding_row = terms.padding_row,
                                        .takes_mean = terms.takes_mean,
                                        .rows = table.numel() / values.size(1),
                                        .width = values.size(1),
                                        .table = mutable_floats(table),
                                        .live_blocks = live_blocks});
}

}  // namespace stoker::ops
