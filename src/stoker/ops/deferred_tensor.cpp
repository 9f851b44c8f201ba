#include "stoker/ops/deferred_tensor.h"

#include <algorithm>

namespace stoker::ops {
namespace {

struct Logits final : dispatch::DeferredValues {
  explicit Logits(LogitMap map) : map(std::move(map)) {}

  bool is_stored() const override { return map.group->is_stored(); }
  void store() const override { map.group->store(); }

  LogitMap map;
};

/// Where each row is among those of the storage, for each place in the dimensions but `class_dim`.
/// Nothing if one of them does not begin with the first class.
std::optional<std::vector<int64_t>> row_slots(at::IntArrayRef sizes, at::IntArrayRef strides,
                                              int64_t offset, int64_t class_dim) {
  std::vector<int64_t> starts{offset};
  for (int64_t dim = 0; dim < std::ssize(sizes); ++dim) {
    if (dim == class_dim) continue;
    std::vector<int64_t> finer;
    for (const int64_t start : starts) {
      for (int64_t i = 0; i < sizes[dim]; ++i) finer.push_back(start + i * strides[dim]);
    }
    starts = std::move(finer);
  }
  const int64_t inner = strides[class_dim];
  const int64_t outer = inner * sizes[class_dim];
  for (int64_t& start : starts) {
    if (start % outer >= inner) return std::nullopt;
    start = start / outer * inner + start % outer;
  }
  return starts;
}

}  // namespace

std::optional<std::vector<int64_t>> LogitMap::rows_of(const at::Tensor& tensor, int64_t dim) const {
  if (tensor.numel() == 0 || tensor.size(dim) != classes || tensor.stride(dim) != class_stride) {
    return std::nullopt;
  }
  auto found = row_slots(tensor.sizes(), tensor.strides(), tensor.storage_offset(), dim);
  if (found)
    std::ranges::transform(*found, found->begin(), [&](int64_t slot) { return rows[slot]; });
  return found;
}

std::optional<LogitMap> LogitMap::of_copy(const at::Tensor& tensor, at::IntArrayRef strides) const {
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    const auto taken = rows_of(tensor, dim);
    const auto slots = taken ? row_slots(tensor.sizes(), strides, 0, dim) : std::nullopt;
    if (!taken || !slots) continue;
    LogitMap copy = *this;
    copy.class_stride = strides[dim];
    copy.rows.resize(slots->size());
    for (size_t i = 0; i < slots->size(); ++i) copy.rows[(*slots)[i]] = (*taken)[i];
    return copy;
  }
  return std::nullopt;
}

at::Tensor deferred(const at::Tensor& unfilled, LogitMap map) {
  return dispatch::deferred_tensor(unfilled, std::make_shared<Logits>(std::move(map)));
}

LogitMap* map_of(const at::Tensor& tensor) {
  auto* const logits = static_cast<Logits*>(dispatch::deferred_values_of(tensor));
  return logits ? &logits->map : nullptr;
}

}  // namespace stoker::ops
