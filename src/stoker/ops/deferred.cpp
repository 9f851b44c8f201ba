#include "stoker/ops/deferred.h"

#include <c10/core/Event.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <ranges>
#include <unordered_map>

#include "stoker/core/fork_safe_mutex.h"
#include "stoker/dispatch/copy_on_write.h"
#include "stoker/dispatch/graph.h"
#include "stoker/dispatch/modes.h"
#include "stoker/dispatch/saved_tensors.h"
#include "stoker/hardware/device.h"
#include "stoker/runtime/work_counts.h"

namespace stoker::ops {
namespace {

/// Whoever happens to read the logits, no mode, tracer or autocast has a say in making them.
struct HeadContextGuard {
  c10::InferenceMode ordinary{false};
  dispatch::NoModesGuard keys;
  c10::NoGradGuard no_grad;
};

/// Guarded by the fork-safe mutex of `DeferredGroup`.
std::vector<std::weak_ptr<DeferredGroup>>& listed_groups() {
  static auto& groups = *new std::vector<std::weak_ptr<DeferredGroup>>;
  return groups;
}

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

at::Tensor kept_for_logits(const at::Tensor& operand, at::ScalarType type) {
  if (!operand.defined()) return {};
  return operand.is_cpu() ? dispatch::values_now(operand)
                          : operand.detach().to(type, /*non_blocking=*/false, /*copy=*/true);
}

DeferredGroup::DeferredGroup(const Head& head, const at::Tensor& logits)
    : pending_({{kept_for_logits(head.input, logits.scalar_type()),
                 kept_for_logits(head.weight, logits.scalar_type()),
                 kept_for_logits(head.bias, logits.scalar_type())},
                head.weight.tensor_data(),
                logits}),
      awaits_loss_(c10::GradMode::is_enabled()),
      stream_(current_stream(logits.device())),
      thread_(dispatch::autograd_thread_id()),
      node_(dispatch::next_node()),
      saved_tensor_hook_(dispatch::innermost_python_hook()) {}

std::shared_ptr<DeferredGroup> DeferredGroup::of(const Head& head, const at::Tensor& logits) {
  shed_old_weights();
  std::shared_ptr<DeferredGroup> group(new DeferredGroup(head, logits));
  const std::scoped_lock lock(fork_safe_mutex<DeferredGroup>());
  listed_groups().push_back(group);
  return group;
}

std::vector<std::shared_ptr<DeferredGroup>> DeferredGroup::all_deferred() {
  std::vector<std::shared_ptr<DeferredGroup>> groups;
  const std::scoped_lock lock(fork_safe_mutex<DeferredGroup>());
  for (const auto& weak : listed_groups()) {
    if (auto group = weak.lock(); group) groups.push_back(std::move(group));
  }
  std::erase_if(groups, [](const auto& group) { return group->is_stored(); });
  listed_groups().assign(groups.begin(), groups.end());
  return groups;
}

/// A loop that collects its logits would collect a weight with each. The latest are spared, since
/// most loops still hold them now, and drop them unread.
void DeferredGroup::shed_old_weights() {
  const std::vector<std::shared_ptr<DeferredGroup>> groups = all_deferred();
  std::unordered_map<const void*, const void*> latest;
  for (const auto& group : std::views::reverse(groups)) {
    const std::optional<StaleWeight> stale = group->stale_weight();
    if (!stale) continue;
    const void* const spared = latest.emplace(stale->successor, stale->data).first->second;
    if (stale->data != spared) group->store();
  }
}

std::optional<DeferredGroup::StaleWeight> DeferredGroup::stale_weight() const {
  const std::scoped_lock lock(mutex_);
  if (!pending_) return std::nullopt;
  const c10::Storage& kept = pending_->head.weight.storage();
  const c10::Storage& given = pending_->given_weight.storage();
  if (kept.nbytes() <= pending_->logits.nbytes()) return std::nullopt;
  // Otherwise a loss's rounding would depend on where the weight lives.
  if (awaits_loss_) return std::nullopt;
  if (given.unique()) return StaleWeight{kept.data(), nullptr};
  if (given.data() != kept.data()) return StaleWeight{kept.data(), given.unsafeGetStorageImpl()};
  return std::nullopt;
}

void DeferredGroup::store() {
  if (is_stored_) return;
  std::optional<Pending> used;  // Freeing a tensor may need Python's lock, so it outlives ours.
  const std::scoped_lock lock(mutex_);
  if (!pending_) return;
  const HeadContextGuard as_head_ran;
  const c10::Stream readers = current_stream(stream_.device());
  const c10::StreamGuard heads(stream_);

  auto& [head, given_weight, logits, later_ops] = *pending_;
  for (PendingOp& op : std::views::reverse(later_ops)) {
    if (op.result.defined() && op.result.storage().unique()) op = {};
  }
  dispatch::give_memory_to(logits);
  head.logits_into(logits.view({-1, head.classes()}), head.input);
  for (PendingOp& op : later_ops) {
    if (!op.run) continue;
    dispatch::give_memory_to(op.result);
    op.run(op.result, op.source);
  }
  if (readers != stream_) {
    c10::Event made(stream_.device_type());
    made.record(stream_);
    made.block(readers);
  }
  runtime::count_work(runtime::Work::unstored_logits, -static_cast<double>(spared_bytes_));
  used.swap(pending_);
  is_stored_ = true;
}

void DeferredGroup::add(PendingOp op) {
  const std::scoped_lock lock(mutex_);
  if (pending_) return pending_->later_ops.push_back(std::move(op));
  const HeadContextGuard as_head_ran;  // Another thread has just read them.
  dispatch::give_memory_to(op.result);
  op.run(op.result, op.source);
}

std::optional<Head> DeferredGroup::head_for_loss(int64_t bytes, bool needs_gradient) {
  const std::scoped_lock lock(mutex_);
  if (!pending_ || (needs_gradient && std::exchange(has_trained_, true))) return std::nullopt;
  awaits_loss_ = false;
  if (bytes > spared_bytes_) {
    runtime::count_work(runtime::Work::unstored_logits, static_cast<double>(bytes - spared_bytes_));
    spared_bytes_ = bytes;
  }
  return pending_->head;
}

at::Tensor DeferredGroup::weight() const {
  const std::scoped_lock lock(mutex_);
  return pending_ ? pending_->given_weight : at::Tensor();
}

bool DeferredGroup::is_of_this_thread_since(uint64_t first_node) const {
  return thread_ == dispatch::autograd_thread_id() && node_ >= first_node;
}

bool DeferredGroup::is_in_later_checkpoint() const {
  const void* const hook = dispatch::innermost_python_hook();
  return hook && hook != saved_tensor_hook_;
}

void store_deferred_since(uint64_t first_node) {
  for (const auto& group : DeferredGroup::all_deferred()) {
    if (group->is_of_this_thread_since(first_node)) group->store();
  }
}

std::vector<at::Tensor> weights_of_deferred() {
  std::vector<at::Tensor> weights;
  for (const auto& group : DeferredGroup::all_deferred()) {
    if (at::Tensor weight = group->weight(); weight.defined()) weights.push_back(weight);
  }
  return weights;
}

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
