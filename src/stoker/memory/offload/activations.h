#pragma once

#include <deque>
#include <mutex>

#include "stoker/memory/offload/store.h"
#include "stoker/memory/saved_storages.h"

namespace stoker::memory {

/// Holds the idle saved tensors on the device to `room_bytes`. The oldest leave first, and come
/// back in the reverse order, ahead of the backward pass as far as there is room.
class OffloadedActivations : public std::enable_shared_from_this<OffloadedActivations> {
 public:
  /// Smaller ones stay where they are.
  static constexpr int64_t kSmallestBytes = int64_t{16} << 10;

  OffloadedActivations(std::shared_ptr<OffloadStore> store, int64_t room_bytes)
      : store_(std::move(store)), room_bytes_(room_bytes) {}

  dispatch::Unpack pack(const at::Tensor& tensor);

  /// Sends away what has become idle. `pack` does this too.
  void make_room();

 private:
  struct Item;
  using ItemPtr = std::shared_ptr<Item>;

  void bring_back(const ItemPtr& item);
  void prefetch();

  std::shared_ptr<OffloadStore> store_;
  int64_t room_bytes_;
  std::recursive_mutex mutex_;
  SavedStorages<Item> known_;
  std::deque<std::weak_ptr<Item>> present_;  ///< In the order in which they were saved.
  std::deque<std::weak_ptr<Item>> away_;
};

}  // namespace stoker::memory
