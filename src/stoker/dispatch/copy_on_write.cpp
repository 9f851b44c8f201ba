#include "stoker/dispatch/copy_on_write.h"

#include <ATen/ops/_lazy_clone.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/COW.h>
#include <c10/core/impl/COWDeleter.h>

#include <fstream>
#include <mutex>
#include <string>
#include <unordered_map>

#include "stoker/core/fork_safe_mutex.h"

namespace c10::impl::cow {
struct COWReference;  // Older releases do not define it.
}  // namespace c10::impl::cow

namespace stoker::dispatch {
namespace {

namespace cow = c10::impl::cow;

// torch does not say how many storages share copy-on-write memory. An explicit instantiation may
// name the private count.
using Count = std::atomic<int64_t> cow::COWDeleterContext::*;
Count sharer_count();

template <Count Member>
struct Expose {
  friend Count sharer_count() { return Member; }
};
template struct Expose<&cow::COWDeleterContext::refcount_>;

/// Null unless the memory is copy-on-write. Newer releases of torch reach it through a reference.
template <class Reference = cow::COWReference>
const cow::COWDeleterContext* shared_context(const c10::DataPtr& data) {
  if constexpr (requires { &Reference::ctx; }) {
    const auto* reference = data.cast_context<Reference>(&cow::cow_deleter);
    return reference ? reference->ctx : nullptr;
  } else {
    return data.cast_context<cow::COWDeleterContext>(&cow::cow_deleter);
  }
}

/// As safetensors and `torch.load` map their files.
bool is_in_private_file_mapping(const void* data) {
  const auto address = reinterpret_cast<uintptr_t>(data);
  std::ifstream maps("/proc/self/maps");
  uintptr_t begin = 0;
  uintptr_t end = 0;
  char dash = 0;
  std::string access;
  std::string rest;
  while (maps >> std::hex >> begin >> dash >> end >> access && std::getline(maps, rest)) {
    if (begin <= address && address < end) return access == "rw-p" && rest.find('/') != rest.npos;
  }
  return false;
}

/// Copy-on-write takes only memory that is freed by its address, so this keeps what really owns it.
class OwnersByAddress {
 public:
  static c10::DataPtr take(c10::DataPtr owner) {
    void* const data = owner.get();
    const std::scoped_lock lock(fork_safe_mutex<OwnersByAddress>());
    owners().emplace(data, std::move(owner));
    return {data, data, &release, c10::kCPU};
  }

 private:
  static std::unordered_multimap<void*, c10::DataPtr>& owners() {
    static auto& all = *new std::unordered_multimap<void*, c10::DataPtr>;
    return all;
  }

  static void release(void* data) {
    std::unique_lock lock(fork_safe_mutex<OwnersByAddress>());
    const auto owner = owners().extract(data);
    lock.unlock();
  }
};

/// Threads may share a model, and torch does not guard a storage's change to copy-on-write.
std::mutex& sharing_mutex() { return fork_safe_mutex<c10::StorageImpl>(); }

/// Resizing gives a shared storage memory of its own, as FSDP does at each step. Some releases of
/// torch still try to end the sharing at the next write, and fail an assertion.
void allow_resizing([[maybe_unused]] c10::StorageImpl& storage) {
#if __has_include(<c10/core/StorageMaterializer.h>)
  storage.clear_materializer();
  storage.set_materializer([](c10::StorageImpl* written) {
    if (cow::is_cow_data_ptr(written->data_ptr())) cow::materialize_cow(written);
  });
#endif
}

}  // namespace

bool is_copy_on_write(const c10::Storage& storage) {
  return cow::is_cow_data_ptr(storage.data_ptr());
}

bool can_copy_on_write(const c10::Storage& storage) {
  return storage.resizable() &&
         (cow::has_simple_data_ptr(*storage.unsafeGetStorageImpl()) || is_copy_on_write(storage));
}

bool is_shared_on_write(const c10::Storage& storage) {
  const cow::COWDeleterContext* context = shared_context(storage.data_ptr());
  return context && context->*sharer_count() > 1;
}

c10::Storage lazy_clone(const c10::Storage& storage) {
  return cow::lazy_clone_storage(*storage.unsafeGetStorageImpl());
}

at::Tensor snapshot(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.storage();
  const bool is_pools = storage.data_ptr().get_deleter() == c10::GetCPUAllocator()->raw_deleter();
  const bool is_shareable = storage.resizable() && (is_pools || is_copy_on_write(storage));
  return is_shareable ? at::_lazy_clone(tensor) : tensor.clone();
}

at::Tensor values_now(const at::Tensor& tensor) {
  const c10::NoGradGuard no_grad;
  c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
  if (!can_copy_on_write(tensor.storage())) return tensor.clone();
  const std::scoped_lock lock(sharing_mutex());
  // A copy at each update would otherwise fault in fresh pages.
  if (storage.allocator() == c10::GetDefaultCPUAllocator()) {
    storage.set_allocator(c10::GetCPUAllocator());
  }
  // Drops what a resize has left of an earlier sharing.
  if (!cow::is_cow_data_ptr(storage.data_ptr())) storage.mutable_data();
  at::Tensor values = at::_lazy_clone(tensor);
  allow_resizing(storage);
  allow_resizing(*values.storage().unsafeGetStorageImpl());
  return values;
}

void make_shareable(const at::Tensor& weight) {
  c10::StorageImpl& storage = *weight.storage().unsafeGetStorageImpl();
  if (storage.resizable() || !weight.is_cpu()) return;
  // An array that numpy was given holds a tensor of its own.
  const size_t known_holders =
      1 + size_t{weight.is_view()} + size_t{storage.pyobj_slot()->load_pyobj() != nullptr};
  if (weight.storage().use_count() > known_holders) return;
  const std::scoped_lock lock(sharing_mutex());
  const c10::DeleterFnPtr deleter = storage.data_ptr().get_deleter();
  if (deleter != c10::GetCPUAllocator()->raw_deleter() &&
      deleter != c10::GetDefaultCPUAllocator()->raw_deleter()) {
    if (!is_in_private_file_mapping(storage.data())) return;
    storage.set_data_ptr_noswap(OwnersByAddress::take(std::move(storage.mutable_data_ptr())));
  }
  storage.set_allocator(c10::GetCPUAllocator());
  storage.set_resizable(true);
}

}  // namespace stoker::dispatch
