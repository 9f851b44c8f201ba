#include "stoker/memory/offload/activations.h"

namespace stoker::memory {
namespace {

using Direction = OffloadStore::Direction;

/// Enough to keep the copying thread busy.
constexpr int64_t kMostInFlight = int64_t{64} << 20;

}  // namespace

struct OffloadedActivations::Item : SavedStorage {
  using SavedStorage::SavedStorage;

  enum class State { present, leaving, away, returning };

  /// In the last two, the transfer's reference stops it from seeming idle.
  bool takes_room() const { return state == State::present ? is_idle() : state != State::away; }

  State state = State::present;
  Chunks chunks;
  Transfer transfer;
};

dispatch::Unpack OffloadedActivations::pack(const at::Tensor& tensor) {
  const std::scoped_lock lock(mutex_);
  make_room();
  if (!SavedStorage::suits(tensor, store_->device()) ||
      size_of(tensor.storage()) < kSmallestBytes) {
    return kept(tensor);
  }
  ItemPtr item = known_.find(tensor.storage());
  if (!item) {
    known_.add(item = std::make_shared<Item>(tensor.storage()));
    present_.push_back(item);
  }
  return [self = shared_from_this(), item, metadata = TensorMetadata(tensor),
          version = Version(tensor)] {
    version.check();
    const std::scoped_lock held(self->mutex_);
    self->bring_back(item);
    at::Tensor unpacked = metadata.within(item->lend(item.use_count() == 1));
    self->prefetch();
    return unpacked;
  };
}

void OffloadedActivations::make_room() {
  const std::scoped_lock lock(mutex_);
  const auto is_dead = [](const std::weak_ptr<Item>& item) { return item.expired(); };
  if (std::erase_if(present_, is_dead) > 0) {
    std::erase_if(away_, is_dead);
    known_.forget_dead();
  }
  std::vector<ItemPtr> idle;
  int64_t held = 0;
  for (const auto& weak : present_) {
    if (const ItemPtr item = weak.lock(); item && item->takes_room()) {
      held += item->size();
      idle.push_back(item);
    }
  }

  // Copies start before the room is used up, so that they are over by the time that it is.
  int64_t staying = held;
  for (const ItemPtr& item : idle) {
    if (staying <= room_bytes_ - std::min(room_bytes_ / 4, kMostInFlight)) break;
    staying -= item->size();
    if (item->state != Item::State::present) continue;
    item->chunks = store_->allocate_chunks(item->size());
    item->transfer =
        store_->start_copy(Direction::from_device, bytes_of(item->storage()), item->chunks);
    item->state = Item::State::leaving;
  }
  for (const ItemPtr& item : idle) {
    if (held <= room_bytes_) break;
    if (item->state == Item::State::present) continue;
    item->state = Item::State::present;  // As it stays if the copy failed.
    item->transfer.wait();
    item->free_memory();
    item->state = Item::State::away;
    held -= item->size();
    // The oldest leave first, so it is near the front.
    present_.erase(std::ranges::find(present_, item, &std::weak_ptr<Item>::lock));
    away_.push_back(item);
  }
}

void OffloadedActivations::bring_back(const ItemPtr& item) {
  if (item->state == Item::State::away) {
    if (!item->has_memory()) item->allocate_memory();
    store_->copy(Direction::to_device, bytes_of(item->storage()), item->chunks);
    present_.push_back(item);
  } else if (item->state != Item::State::present) {
    item->state = item->state == Item::State::leaving ? Item::State::present : Item::State::away;
    item->transfer.wait();
  }
  item->state = Item::State::present;
  item->chunks.clear();
}

void OffloadedActivations::prefetch() {
  if (away_.empty()) return;
  int64_t held = 0;
  std::erase_if(present_, [&](const auto& weak) {
    const ItemPtr item = weak.lock();
    if (item && item->takes_room()) held += item->size();
    return !item;
  });
  for (; !away_.empty(); away_.pop_back()) {
    const ItemPtr item = away_.back().lock();
    if (!item || item->state != Item::State::away) continue;
    held += item->size();
    if (held > room_bytes_) return;
    if (!item->has_memory()) item->allocate_memory();
    item->transfer =
        store_->start_copy(Direction::to_device, bytes_of(item->storage()), item->chunks);
    item->state = Item::State::returning;
    present_.push_back(item);
  }
}

}  // namespace stoker::memory
