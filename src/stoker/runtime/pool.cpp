#include "stoker/runtime/pool.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <c10/util/env.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <unordered_map>

#include "stoker/core/text.h"
#include "stoker/runtime/arena.h"

namespace stoker::runtime::pool {
namespace {

// Small tensors often live long, as losses kept in a list do. An arena of their own stops them
// from pinning the middle of a large hole.
constexpr size_t kLargestSmallBlock = size_t{32} << 10;

class Pool final : public c10::Allocator {
 public:
  static Pool& instance() {
    static Pool& pool = *new Pool;  // Tensors may be freed while the process exits.
    return pool;
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* pointer = bytes == 0 ? nullptr : take(bytes);
    c10::profiledCPUMemoryReporter().New(pointer, bytes);
    // oneDNN allocates through raw_allocate, which needs the data to be its own context.
    return {pointer, pointer, &give_back, c10::kCPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &give_back; }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  Stats stats() {
    const std::scoped_lock lock(mutex_);
    return {live_, peak_, static_cast<int64_t>(small_.footprint() + large_.footprint())};
  }

  void reset_peak() {
    const std::scoped_lock lock(mutex_);
    peak_ = live_;
  }

  void watch(std::atomic<int64_t>& peak) {
    const std::scoped_lock lock(mutex_);
    peak = live_;
    watches_.push_back(&peak);
  }

  void unwatch(std::atomic<int64_t>& peak) {
    const std::scoped_lock lock(mutex_);
    std::erase(watches_, &peak);
  }

  bool has_counted(void* pointer) {
    const std::scoped_lock lock(mutex_);
    return large_.holds(pointer) || small_.holds(pointer) || unpooled_.contains(pointer);
  }

  void release_free_pages() {
    const std::scoped_lock lock(mutex_);
    small_.release_free_pages();
    large_.release_free_pages();
  }

  std::atomic<bool> keeps_pages = c10::utils::check_env("STOKER_POOL").value_or(true);

 private:
  Pool() {
    // A child of fork() must not inherit the lock from a thread that does not exist there.
    const auto unlock = [] { instance().mutex_.unlock(); };
    pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
  }

  void* take(size_t bytes) {
    void* pointer = keeps_pages ? nullptr : c10::alloc_cpu(bytes);
    std::unique_lock lock(mutex_);
    if (pointer) {
      unpooled_.emplace(pointer, bytes);
    } else {
      pointer = (bytes <= kLargestSmallBlock ? small_ : large_).allocate(bytes);
    }
    if (!pointer) {
      const auto live = static_cast<double>(live_);
      lock.unlock();
      TORCH_CHECK_WITH(OutOfMemoryError, false, "CPU out of memory: can't allocate memory for ",
                       format_bytes(static_cast<double>(bytes)), " while tensors hold ",
                       format_bytes(live), "; use a smaller batch, with grad_accum_steps");
    }
    live_ += static_cast<int64_t>(bytes);
    peak_ = std::max(peak_, live_);
    for (std::atomic<int64_t>* peak : watches_) *peak = std::max(peak->load(), live_);
    return pointer;
  }

  /// False if the memory is torch's own. That includes blocks from before the pool was installed,
  /// since oneDNN frees through whichever allocator is current.
  bool reclaim(void* pointer) {
    const std::scoped_lock lock(mutex_);
    std::optional<size_t> bytes = large_.free(pointer);
    if (!bytes) bytes = small_.free(pointer);
    const bool pooled = bytes.has_value();
    if (!pooled) {
      if (const auto entry = unpooled_.extract(pointer)) bytes = entry.mapped();
    }
    live_ -= static_cast<int64_t>(bytes.value_or(0));
    return pooled;
  }

  static void give_back(void* pointer) {
    if (!pointer) return;
    c10::profiledCPUMemoryReporter().Delete(pointer);
    if (!instance().reclaim(pointer)) c10::free_cpu(pointer);
  }

  std::mutex mutex_;
  Arena small_{size_t{1} << 30, /*huge_pages=*/false};
  Arena large_{size_t{64} << 30, /*huge_pages=*/true};
  std::unordered_map<void*, size_t> unpooled_;
  int64_t live_ = 0;
  int64_t peak_ = 0;
  std::vector<std::atomic<int64_t>*> watches_;
};

}  // namespace

void install() {
  static std::once_flag once;
  std::call_once(once, [] {
    if (c10::GetCPUAllocator() == c10::GetDefaultCPUAllocator()) {
      c10::SetCPUAllocator(&Pool::instance());
    }
  });
}

bool is_installed() { return c10::GetCPUAllocator() == &Pool::instance(); }
bool keeps_pages() { return Pool::instance().keeps_pages; }
void set_keeps_pages(bool keep) { Pool::instance().keeps_pages = keep; }
Stats stats() { return Pool::instance().stats(); }
void reset_peak() { Pool::instance().reset_peak(); }
bool has_counted(const void* pointer) {
  return Pool::instance().has_counted(const_cast<void*>(pointer));
}
PeakWatch::PeakWatch() { Pool::instance().watch(peak_); }
PeakWatch::~PeakWatch() { Pool::instance().unwatch(peak_); }
void release_free_pages() { Pool::instance().release_free_pages(); }

}  // namespace stoker::runtime::pool
