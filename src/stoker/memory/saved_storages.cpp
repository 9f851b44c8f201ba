#include "stoker/memory/saved_storages.h"

#include "stoker/dispatch/copy_on_write.h"

namespace stoker::memory {
namespace {

c10::Storage sole_alias(const c10::Storage& storage) {
  return {c10::Storage::use_byte_size_t(), storage.nbytes(),
          c10::DataPtr(
              storage.mutable_data(), new c10::Storage(storage),
              [](void* owner) { delete static_cast<c10::Storage*>(owner); }, storage.device())};
}

}  // namespace

// Some kernels save a copy-on-write clone of what the next op then saves itself. One clone of our
// own stands for both, or neither would ever be idle.
SavedStorage::SavedStorage(const c10::Storage& storage)
    : is_own_clone_(dispatch::is_copy_on_write(storage)),
      storage_(is_own_clone_ ? dispatch::lazy_clone(storage) : storage) {}

bool SavedStorage::suits(const at::Tensor& tensor, c10::Device device) {
  return is_ordinary(tensor) && tensor.device() == device && tensor.storage().resizable() &&
         tensor.storage().allocator() != nullptr && tensor.storage().data() != nullptr;
}

bool SavedStorage::stands_for(const c10::Storage& other) const {
  return storage_.is_alias_of(other) || (is_own_clone_ && storage_.data() == other.data());
}

bool SavedStorage::is_idle() const {
  return storage_.unique() && !dispatch::is_shared_on_write(storage_);
}

c10::Storage SavedStorage::lend(bool is_only_save) const {
  return is_only_save && is_idle() ? sole_alias(storage_) : storage_;
}

void SavedStorage::free_memory() {
  storage_.mutable_data();  // Ends copy-on-write, which costs the last sharer nothing.
  storage_.set_data_ptr_noswap({nullptr, storage_.device()});
}

void SavedStorage::allocate_memory() {
  storage_.set_data_ptr_noswap(
      std::move(new_storage(size(), storage_.device()).mutable_data_ptr()));
}

dispatch::Unpack kept(const at::Tensor& tensor) {
  return [tensor, version = Version(tensor)] {
    version.check();
    const bool is_idle = SavedStorage::suits(tensor, tensor.device()) && tensor.use_count() == 1 &&
                         tensor.storage().unique() &&
                         !dispatch::is_shared_on_write(tensor.storage());
    return is_idle ? TensorMetadata(tensor).within(sole_alias(tensor.storage())) : tensor;
  };
}

}  // namespace stoker::memory
