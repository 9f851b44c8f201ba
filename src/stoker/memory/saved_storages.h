#pragma once

#include <memory>
#include <unordered_map>

#include "stoker/dispatch/saved_tensors.h"
#include "stoker/memory/tensor_metadata.h"

namespace stoker::memory {

/// The storage behind one or more saved tensors. Once the program has let go of it, it is *idle*:
/// nothing can see its bytes until backward asks, so they may leave the device.
class SavedStorage {
 public:
  explicit SavedStorage(const c10::Storage& storage);

  /// Whether a tensor's storage is the allocator's own, and so can be emptied and filled again.
  static bool suits(const at::Tensor& tensor, c10::Device device);

  bool stands_for(const c10::Storage& other) const;
  bool is_idle() const;
  bool has_memory() const { return storage_.data() != nullptr; }
  int64_t size() const { return size_of(storage_); }
  const c10::Storage& storage() const { return storage_; }

  /// For a save that is read back. If it `is_only_save` and the storage is idle, the result has no
  /// other user that a kernel could see, so that it may be overwritten as it would be without us.
  c10::Storage lend(bool is_only_save) const;

  void free_memory();
  void allocate_memory();

 private:
  bool is_own_clone_;
  c10::Storage storage_;
};

/// Finds the `Item`, derived from SavedStorage, that the saves of one storage share.
template <class Item>
class SavedStorages {
 public:
  std::shared_ptr<Item> find(const c10::Storage& storage) const {
    const auto found = items_.find(storage.data());
    std::shared_ptr<Item> item = found == items_.end() ? nullptr : found->second.lock();
    return item && item->stands_for(storage) ? item : nullptr;
  }

  void add(const std::shared_ptr<Item>& item) { items_[item->storage().data()] = item; }
  void forget_dead() {
    std::erase_if(items_, [](const auto& entry) { return entry.second.expired(); });
  }

 private:
  std::unordered_map<const void*, std::weak_ptr<Item>> items_;
};

/// Keeps a saved tensor as autograd itself would.
dispatch::Unpack kept(const at::Tensor& tensor);

}  // namespace stoker::memory
