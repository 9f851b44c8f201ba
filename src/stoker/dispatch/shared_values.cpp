#include "stoker/dispatch/shared_values.h"

#include <ATen/ops/_lazy_clone.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/COW.h>

#include <fstream>
#include <mutex>
#include <string>
#include <unordered_map>

#include "stoker/core/fork_safe_mutex.h"

namespace stoker::dispatch {
namespace {

bool can_copy_on_write(const c10::StorageImpl& storage) {
  return c10::impl::cow::has_simple_data_ptr(storage) ||
         c10::impl::cow::is_cow_data_ptr(storage.data_ptr());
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

/// Resizing gives a shared storage memory of its own, as FSDP does at each step. Newer releases of
/// torch still try to end the sharing at the next write, and fail an assertion.
void allow_resizing([[maybe_unused]] c10::StorageImpl& storage) {
#if __has_include(<c10/core/StorageMaterializer.h>)
  storage.clear_materializer();
  storage.set_materializer([](c10::StorageImpl* written) {
    if (c10::impl::cow::is_cow_data_ptr(written->data_ptr()))
      c10::impl::cow::materialize_cow(written);
  });
#endif
}

}  // namespace

at::Tensor values_now(const at::Tensor& tensor) {
  const c10::NoGradGuard no_grad;
  c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
  if (!storage.resizable() || !can_copy_on_write(storage)) return tensor.clone();
  const std::scoped_lock lock(sharing_mutex());
  // A copy at each update would otherwise fault in fresh pages.
  if (storage.allocator() == c10::GetDefaultCPUAllocator()) {
    storage.set_allocator(c10::GetCPUAllocator());
  }
  // Drops what a resize has left of an earlier sharing.
  if (!c10::impl::cow::is_cow_data_ptr(storage.data_ptr())) storage.mutable_data();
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
