#include "stoker/memory/undo_log.h"

#include <ATen/Context.h>
#include <ATen/core/function_schema.h>

#include <algorithm>
#include <ranges>

#include "stoker/allocator/pool.h"
#include "stoker/allocator/spill.h"
#include "stoker/dispatch/copy_on_write.h"
#include "stoker/dispatch/disguise.h"
#include "stoker/dispatch/intercept.h"
#include "stoker/dispatch/modes.h"
#include "stoker/dispatch/op_observer.h"
#include "stoker/ops/deferred.h"

namespace stoker::memory {
namespace {

constexpr int64_t kLargestCopiedAtOnce = int64_t{1} << 20;

/// While it lives, no watch, mode, tracer or meter sees what the thread does.
struct Unobserved {
  dispatch::NoObserversGuard by_watches;
  dispatch::NoModesGuard by_modes;
  allocator::pool::Unmetered by_meters;
};

/// Does not store deferred logits.
c10::StorageImpl* storage_of(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
}

bool is_copied_on_write(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.storage();
  return size_of(storage) > kLargestCopiedAtOnce && dispatch::can_copy_on_write(storage);
}

bool is_same_view(const at::Tensor& one, const at::Tensor& other) {
  return one.is_alias_of(other) && one.storage_offset() == other.storage_offset() &&
         one.sizes() == other.sizes() && one.strides() == other.strides() &&
         one.dtype() == other.dtype();
}

/// The norms' schemas do not say that they write to their statistics.
bool is_written_to(const c10::Argument& argument) {
  return (argument.alias_info() && argument.alias_info()->isWrite()) ||
         argument.name().starts_with("running_");
}

}  // namespace

UndoLog::~UndoLog() {
  const allocator::pool::Unmetered as_when_they_were_made;
  ranges_.clear();
}

at::Tensor UndoLog::Range::changed() const {
  const c10::Storage live(storage.lock());
  const bool may_differ =
      live && live.data() != copy.storage().data() && first + copy.numel() <= size_of(live);
  return may_differ ? bytes_of(live, first, copy.numel()) : at::Tensor();
}

void UndoLog::keep_view(const at::Tensor& tensor) {
  if (!is_ordinary(tensor)) return;
  const dispatch::NoModesGuard no_modes;
  views_.push_back({decltype(View::tensor)(tensor.getIntrusivePtr()), tensor.variable_data(),
                    Version(tensor), tensor.requires_grad()});
}

void UndoLog::keep(const at::Tensor& tensor) {
  if (!is_ordinary(tensor)) return;
  keep_view(tensor);
  keep_bytes(bytes_spanned_by(tensor), is_copied_on_write(tensor));
}

int64_t UndoLog::bytes_to_keep(const at::Tensor& tensor) {
  return is_ordinary(tensor) && !is_copied_on_write(tensor) ? bytes_spanned_by(tensor).numel() : 0;
}

void UndoLog::keep_bytes(const at::Tensor& bytes, bool on_write) {
  const int64_t first = bytes.storage_offset();
  const auto covers = [&](const auto& entry) {
    const Range& range = ranges_[entry.second];
    return range.first <= first && first + bytes.numel() <= range.first + range.copy.numel();
  };
  const auto [begin, end] = kept_.equal_range(storage_of(bytes));
  if (bytes.numel() == 0 || std::any_of(begin, end, covers)) return;
  const Unobserved unobserved;
  ranges_.push_back({bytes.storage().getWeakStorageImpl(), first,
                     on_write ? bytes._lazy_clone() : bytes.clone()});
  kept_.emplace(storage_of(bytes), ranges_.size() - 1);
}

void UndoLog::keep_state(const at::Generator& generator) {
  const bool is_kept =
      std::ranges::any_of(generators_, [&](const auto& kept) { return kept.first == generator; });
  if (is_kept || generator == at::globalContext().defaultGenerator(generator.device())) return;
  const Unobserved unobserved;
  generators_.emplace_back(generator, generator.get_state());
}

/// Last to first, so that the oldest entry for anything is the one that stands.
void UndoLog::roll_back() const {
  const Unobserved unobserved;
  const allocator::UnmapGuard in_case_of_offload;
  for (const Range& range : std::views::reverse(ranges_)) {
    if (const at::Tensor bytes = range.changed(); bytes.defined()) bytes.copy_(range.copy);
  }
  for (const View& view : std::views::reverse(views_)) {
    const at::Tensor live(view.tensor.lock());
    if (!is_ordinary(live)) continue;
    if (!is_same_view(live, view.memory)) live.set_data(view.memory);
    if (live.requires_grad() != view.requires_grad && live.is_leaf()) {
      live.set_requires_grad(view.requires_grad);
    }
  }
  for (const auto& [generator, state] : generators_) at::Generator(generator).set_state(state);
}

void UndoLog::undo() const {
  roll_back();
  for (const View& view : std::views::reverse(views_)) view.version.restore();
}

void UndoLog::replay(c10::function_ref<void()> work) const {
  for (const auto& [storage, read] : reads_) {
    TORCH_CHECK(read.version.is_current() || kept_.contains(storage), "a tensor of shape ",
                c10::IntArrayRef(read.shape),
                " that a recomputed block reads has been modified by an inplace operation before "
                "backward; change a copy of it, or make it a buffer of the block");
  }
  UndoLog present;
  for (const View& view : views_) present.keep_view(at::Tensor(view.tensor.lock()));
  for (const Range& range : ranges_) {
    const at::Tensor bytes = range.changed();
    if (bytes.defined()) present.keep_bytes(bytes, /*on_write=*/false);
  }
  for (const auto& kept : generators_) present.keep_state(kept.first);
  try {
    roll_back();
    const Watch watch(present);
    work();
  } catch (...) {
    present.undo();
    throw;
  }
  present.undo();
}

UndoLog::Watch::Watch(UndoLog& undo_log)
    : undo_log_(undo_log),
      observer_(
          dispatch::OpObserver::Purpose::undo,
          [this](const dispatch::ObservedOp& op) { begin(op); },
          [this](const dispatch::ObservedOp& op) { end(op); }) {}

/// An op answers for those that it is made of. A record without a schema, as that of a custom
/// autograd function, does not.
void UndoLog::Watch::begin(const dispatch::ObservedOp& op) {
  const std::string_view name = op.name();
  if (name.starts_with("aten::rrelu")) undo_log_.saves_before_filling_ = true;
  const std::optional<c10::FunctionSchema> schema = op_ ? std::nullopt : op.operator_schema();
  if (!schema) return;
  op_ = &op;
  inputs_.clear();
  if (name == "aten::lift_fresh") return;  // Its input has just been made, without an op.
  for (size_t i = 0; i < std::min(op.inputs().size(), schema->arguments().size()); ++i) {
    if (op.inputs()[i].isGenerator()) undo_log_.keep_state(op.inputs()[i].toGenerator());
    dispatch::for_each_tensor(op.inputs().slice(i, 1), [&](const at::Tensor& given) {
      const at::Tensor tensor = dispatch::undisguised(given);
      const bool is_written = is_written_to(schema->arguments()[i]);
      if (dispatch::is_deferred(tensor)) {
        inputs_.push_back(storage_of(tensor));
        if (is_written && !created_.contains(storage_of(tensor))) dispatch::store_deferred(tensor);
      }
      if (is_ordinary(tensor)) note_input(tensor, is_written);
    });
  }
}

void UndoLog::Watch::note_input(const at::Tensor& tensor, bool is_written) {
  const c10::StorageImpl* storage = inputs_.emplace_back(storage_of(tensor));
  if (created_.contains(storage)) return;
  if (is_written) {
    undo_log_.keep_view(tensor);
    undo_log_.keep_bytes(bytes_spanned_by(tensor), /*on_write=*/false);
  } else if (tensor.numel() > 0 && !undo_log_.reads_.contains(storage)) {
    undo_log_.reads_.emplace(storage, Read{tensor.storage().getWeakStorageImpl(), Version(tensor),
                                           c10::DimVector(tensor.sizes())});
  }
}

/// Within an op, an input may be given new memory, as a channels-last one is.
void UndoLog::Watch::end(const dispatch::ObservedOp& op) {
  if (op_ != &op && !std::string_view(op.name()).starts_with("aten::empty")) return;
  dispatch::for_each_tensor(op.outputs(), [&](const at::Tensor& result) {
    const at::Tensor output = dispatch::undisguised(result);
    if ((dispatch::is_deferred(output) || is_ordinary(output)) &&
        std::ranges::count(inputs_, storage_of(output)) == 0) {
      created_.emplace(storage_of(output),
                       output.unsafeGetTensorImpl()->unsafe_storage().getWeakStorageImpl());
    }
  });
  if (op_ != &op) return;
  op_ = nullptr;
  inputs_.clear();
}

}  // namespace stoker::memory
