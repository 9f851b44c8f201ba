#include "stoker/memory.h"
#include "stoker/memory/offload/store.h"
#include "stoker/memory/plan/budget.h"
#include "stoker/memory/tensor_metadata.h"

namespace stoker {

using memory::in_units;
using Direction = memory::OffloadStore::Direction;

struct RAMVRAM::Entry {
  memory::TensorMetadata metadata;
  int64_t bytes;
  at::Tensor tensor;  ///< Undefined while it is offloaded.
  memory::Chunks chunks;
  std::list<int64_t>::iterator use;
};

RAMVRAM::RAMVRAM(const OffloadOptions& options) {
  const memory::OffloadSetup setup(options, /*default_percent=*/85);
  store_ = setup.store;
  whole_bytes_ = setup.whole_bytes;
  stats_.limit_bytes = setup.limit_bytes;
}

RAMVRAM::~RAMVRAM() = default;
RAMVRAM::RAMVRAM(RAMVRAM&&) noexcept = default;
RAMVRAM& RAMVRAM::operator=(RAMVRAM&&) noexcept = default;

RAMVRAM::Entry& RAMVRAM::entry_of(int64_t id) {
  const auto found = entries_.find(id);
  TORCH_CHECK_INDEX(found != entries_.end(), "the store has no tensor with the id ", id,
                    "; use an id that store() gave, and that was not removed");
  return *found->second;
}

void RAMVRAM::count(const Entry& entry, int sign) {
  const bool is_here = entry.tensor.defined();
  (is_here ? stats_.on_device : stats_.offloaded) += sign;
  (is_here ? stats_.device_bytes : stats_.offloaded_bytes) += sign * entry.bytes;
}

memory::Chunks RAMVRAM::copy_out(const at::Tensor& dense) {
  const at::Tensor bytes = memory::bytes_spanned_by(dense);
  memory::Chunks chunks = store_->allocate_chunks(bytes.numel());
  store_->copy(Direction::from_device, bytes, chunks);
  ++stats_.offloads;
  return chunks;
}

void RAMVRAM::make_room(int64_t bytes) {
  while (stats_.device_bytes + bytes > stats_.limit_bytes) offload_oldest();
}

int64_t RAMVRAM::store(const at::Tensor& tensor) {
  const at::Tensor values =
      tensor.defined() ? tensor.detach().resolve_conj().resolve_neg() : tensor;
  TORCH_CHECK_TYPE(memory::is_ordinary(values),
                   "only a dense tensor that has values can be stored; convert this one first");
  const auto bytes = static_cast<int64_t>(values.nbytes());
  const auto add = [&](Entry entry) {
    count(entry, 1);
    entries_.emplace(next_id_, std::make_unique<Entry>(std::move(entry)));
    return next_id_++;
  };
  if (bytes > stats_.limit_bytes) {
    const at::Tensor dense = values.is_non_overlapping_and_dense() ? values : values.contiguous();
    return add({memory::TensorMetadata(dense), bytes, {}, copy_out(dense)});
  }
  make_room(bytes);
  const allocator::SpillGuard on_device(nullptr);
  const at::Tensor copy =
      values.to(store_->device(), values.scalar_type(), /*non_blocking=*/false, /*copy=*/true);
  return add({memory::TensorMetadata(copy), bytes, copy, {}, uses_.insert(uses_.end(), next_id_)});
}

at::Tensor RAMVRAM::get(int64_t id) {
  Entry& entry = entry_of(id);
  if (entry.tensor.defined()) {
    uses_.splice(uses_.end(), uses_, entry.use);
    return entry.tensor;
  }
  TORCH_CHECK_WITH(OutOfMemoryError, entry.bytes <= stats_.limit_bytes, "tensor ", id, " has ",
                   in_units(entry.bytes), ", and the store's limit is ",
                   in_units(stats_.limit_bytes), "; raise the budget, or store it in parts");
  make_room(entry.bytes);
  const allocator::SpillGuard on_device(nullptr);
  const c10::Storage storage = memory::new_storage(entry.bytes, store_->device());
  store_->copy(Direction::to_device, memory::bytes_of(storage), entry.chunks);
  count(entry, -1);
  entry.tensor = entry.metadata.at_start_of(storage);
  entry.chunks.clear();
  entry.use = uses_.insert(uses_.end(), id);
  count(entry, 1);
  ++stats_.restores;
  return entry.tensor;
}

void RAMVRAM::offload(int64_t id) {
  Entry& entry = entry_of(id);
  if (!entry.tensor.defined()) return;
  TORCH_CHECK_VALUE(memory::bytes_spanned_by(entry.tensor).numel() == entry.bytes, "tensor ", id,
                    " was resized in place; remove it, and store it again");
  entry.chunks = copy_out(entry.tensor);
  entry.metadata = memory::TensorMetadata(entry.tensor);
  count(entry, -1);
  entry.tensor.reset();
  uses_.erase(entry.use);
  count(entry, 1);
}

std::optional<int64_t> RAMVRAM::offload_oldest() {
  if (uses_.empty()) return std::nullopt;
  const int64_t id = uses_.front();
  offload(id);
  return id;
}

void RAMVRAM::remove(int64_t id) {
  const Entry& entry = entry_of(id);
  count(entry, -1);
  if (entry.tensor.defined()) uses_.erase(entry.use);
  entries_.erase(id);
}

void RAMVRAM::clear() {
  while (!entries_.empty()) remove(entries_.begin()->first);
}

double RAMVRAM::usage() const {
  return 100 * static_cast<double>(stats_.device_bytes) / static_cast<double>(whole_bytes_);
}

std::string RAMVRAM::report() const {
  return c10::str("RAMVRAM: ", stats_.on_device, " tensors of ", in_units(stats_.device_bytes),
                  " on ", store_->device(), ", within ", in_units(stats_.limit_bytes), "; ",
                  stats_.offloaded, " of ", in_units(stats_.offloaded_bytes), " in ",
                  store_->describe(), "; ", stats_.offloads, " offloads and ", stats_.restores,
                  " restores");
}

}  // namespace stoker
