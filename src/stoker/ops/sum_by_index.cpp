// The gradient of `table[indices]` is a sum by index. On a CPU, torch's threads race to add the
// terms, so that a run would not repeat. In a scope, one thread adds them in order.

#include <ATen/ops/_index_put_impl_ops.h>

#include "stoker/core/alone.h"
#include "stoker/ops/route.h"

namespace stoker::ops {
namespace {

using IndexPut = at::_ops::_index_put_impl_;

at::Tensor& put_one_by_one(c10::DispatchKeySet keys, at::Tensor& table,
                           const c10::List<std::optional<at::Tensor>>& indices,
                           const at::Tensor& values, bool accumulates, bool unsafe) {
  std::optional<WorkAlone> alone;
  if (accumulates && table.is_cpu() && runtime::current_scope()) alone.emplace();
  return IndexPut::redispatch(keys & detail::kBackends, table, indices, values, accumulates,
                              unsafe);
}

void install_sum_by_index() {
  detail::register_kernel<IndexPut>(c10::DispatchKey::BackendSelect, TORCH_FN(put_one_by_one));
}

[[maybe_unused]] const int kSumByIndex = runtime::add_route(IndexPut::name, &install_sum_by_index);

}  // namespace
}  // namespace stoker::ops
