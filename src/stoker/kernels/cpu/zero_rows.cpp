#include "stoker/kernels/cpu/math.h"
#include "stoker/kernels/gemm.h"
#include "stoker/kernels/threads.h"

namespace stoker::kernels {
namespace {

bool holds_for_row(const FindZeroRows::Rows& matrix, int64_t row, const auto& test) {
  bool holds = false;
  with_any_element(matrix.values.format, [&]<class Element> {
    holds = test(matrix.values.as<Element>() + row * matrix.stride, matrix.columns);
  });
  return holds;
}

}  // namespace

template <>
void FindZeroRows::run<kIsa>() const {
  const auto zero = [](const auto* values, int64_t size) { return all_zero(values, size); };
  const auto finite = [](const auto* values, int64_t size) { return all_finite(values, size); };
  // Most rows are decided by their first vector, so a task takes more than its share of elements.
  for_each_row(rows, divide_up(first.columns, 4), [&](int64_t row) {
    is_zero[row] = holds_for_row(first, row, zero)
                       ? !second.values || holds_for_row(second, row, finite)
                       : second.values && !needs_first_zero && holds_for_row(second, row, zero) &&
                             holds_for_row(first, row, finite);
  });
}

}  // namespace stoker::kernels
