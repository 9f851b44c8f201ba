#include "stoker/allocator/pool.h"

#include <ATen/Parallel.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <c10/util/env.h>
#include <malloc.h>
#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <unordered_map>

#include "stoker/allocator/arena.h"
#include "stoker/hardware.h"
#include "stoker/kernels/threads.h"

namespace stoker::allocator::pool {
namespace {

// Small tensors often live long, as losses kept in a list do. An arena of their own stops them
// from pinning the middle of a large hole.
constexpr size_t kLargestSmallBlock = size_t{32} << 10;

thread_local int unmetered = 0;

class Pool final : public c10::Allocator {
 public:
  static Pool& instance() {
    static Pool& pool = *new Pool;  // Tensors may be freed while the process exits.
    return pool;
  }

  c10::DataPtr allocate(size_t bytes) override {
    Spill* const spill = bytes < Spill::kSmallestBytes ? nullptr : SpillGuard::current();
    void* pointer = spill ? spill->take(bytes) : bytes == 0 ? nullptr : take(bytes);
    c10::profiledCPUMemoryReporter().New(pointer, bytes);
    // oneDNN allocates through raw_allocate, which needs the data to be its own context.
    return {pointer, pointer, &give_back, c10::kCPU};
  }

  c10::DataPtr allocate_untouched(size_t bytes) {
    std::unique_lock lock(mutex_);
    check_limits(bytes);
    void* pointer =
        mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pointer == MAP_FAILED) refuse(lock, bytes);
    madvise(pointer, bytes, MADV_NOHUGEPAGE);
    mapped_.emplace(pointer, bytes);
    count(static_cast<int64_t>(bytes));
    lock.unlock();
    c10::profiledCPUMemoryReporter().New(pointer, bytes);
    return {pointer, pointer, &give_back, c10::kCPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &give_back; }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    // An update ends the sharing of a head's weight with logits that are still held.
    constexpr int64_t kBytesPerTask = 1 << 18;
    kernels::parallel_for(bytes, kBytesPerTask, [=, this](int64_t begin, int64_t end) {
      default_copy_data(static_cast<char*>(to) + begin, static_cast<const char*>(from) + begin,
                        end - begin);
    });
  }

  Stats stats() {
    const std::scoped_lock lock(mutex_);
    size_t held = small_.footprint() + large_.footprint();
    for (const auto& [pointer, bytes] : mapped_) held += bytes;
    return {live_, peak_, static_cast<int64_t>(held)};
  }

  void reset_peak() {
    const std::scoped_lock lock(mutex_);
    peak_ = live_;
  }

  void add(std::atomic<int64_t>& peak) {
    const std::scoped_lock lock(mutex_);
    peak = live_;
    peaks_.push_back(&peak);
  }

  void remove(std::atomic<int64_t>& peak) {
    const std::scoped_lock lock(mutex_);
    std::erase(peaks_, &peak);
  }

  void add(Meter::Account& meter) {
    const std::scoped_lock lock(mutex_);
    meters_.push_back(&meter);
    if (!meter.limit) return;
    // With no slack for holes, every step would give pages back and fault them in again.
    const size_t room = std::max<int64_t>(meter.limit->room_bytes, 0);
    meter.most_resident =
        large_.resident_bytes() - large_.idle_bytes() + room + room / 16 + 2 * kHugePage;
    large_.trim_to(meter.most_resident);
  }

  void remove(Meter::Account& meter) {
    const std::scoped_lock lock(mutex_);
    std::erase(meters_, &meter);
  }

  bool has_counted(void* pointer) {
    const std::scoped_lock lock(mutex_);
    return large_.holds(pointer) || small_.holds(pointer) || unpooled_.contains(pointer) ||
           mapped_.contains(pointer);
  }

  void release_free_pages() {
    const std::scoped_lock lock(mutex_);
    small_.release_free_pages();
    large_.release_free_pages();
  }

  std::atomic<bool> keeps_pages = c10::utils::check_env("STOKER_POOL").value_or(true);

 private:
  Pool() {
    // A child of fork() must not inherit the lock, or counters on the stack, from a thread that
    // does not exist there.
    pthread_atfork([] { instance().mutex_.lock(); }, [] { instance().mutex_.unlock(); },
                   [] {
                     instance().meters_.clear();
                     instance().peaks_.clear();
                     instance().mutex_.unlock();
                   });
  }

  /// Throws if a limit refuses so many bytes. Returns any meter whose limit sends them to the disk.
  /// A helper thread is never refused, since the libraries that run there cannot throw.
  Meter::Account* check_limits(size_t bytes) {
    if (unmetered > 0) return nullptr;
    for (Meter::Account* meter : meters_) {
      if (!meter->limit || meter->thread != std::this_thread::get_id()) continue;
      const int64_t wanted = meter->bytes - meter->overflow_bytes + static_cast<int64_t>(bytes);
      if (wanted <= meter->limit->room_bytes || at::in_parallel_region()) continue;
      if (!meter->limit->overflow) meter->limit->refuse(wanted);
      if (bytes >= Spill::kSmallestBytes) return meter;
    }
    return nullptr;
  }

  void count(int64_t change) {
    live_ += change;
    peak_ = std::max(peak_, live_);
    for (std::atomic<int64_t>* peak : peaks_) *peak = std::max(peak->load(), live_);
    count_in_meters(change, /*is_overflow=*/false);
  }

  void count_in_meters(int64_t change, bool is_overflow) {
    if (unmetered > 0) return;
    for (Meter::Account* meter : meters_) {
      if (meter->thread != std::this_thread::get_id() && !at::in_parallel_region()) continue;
      meter->peak = std::max(meter->peak.load(), meter->bytes += change);
      if (is_overflow) meter->overflow_bytes += change;
      if (meter->limit && change > 0) large_.trim_to(meter->most_resident);
    }
  }

  void refuse(std::unique_lock<std::mutex>& lock, size_t bytes) const {
    const auto live = static_cast<double>(live_);
    lock.unlock();
    // Accelerate and Lightning know by torch's own words when to try a smaller batch.
    TORCH_CHECK_WITH(OutOfMemoryError, false,
                     "CPU out of memory: DefaultCPUAllocator: can't allocate memory for ",
                     format_bytes(static_cast<double>(bytes)), " while tensors hold ",
                     format_bytes(live), "; use a smaller batch, with grad_accum_steps");
  }

  std::optional<size_t> unmap(void* pointer) {
    const auto entry = mapped_.extract(pointer);
    if (!entry) return std::nullopt;
    munmap(pointer, entry.mapped());
    return entry.mapped();
  }

  /// The meter is this thread's. A spill has a lock of its own, which must not be taken under ours.
  void* overflow(Meter::Account& meter, Spill& spill, size_t bytes) {
    void* const pointer = spill.take(bytes);
    if (!meter.unmapping) meter.unmapping.emplace();
    const std::scoped_lock lock(mutex_);
    overflowed_.emplace(pointer, bytes);
    count_in_meters(static_cast<int64_t>(bytes), /*is_overflow=*/true);
    return pointer;
  }

  void* take(size_t bytes) {
    std::unique_lock lock(mutex_);
    if (Meter::Account* const full = check_limits(bytes); full && full->limit) {
      lock.unlock();
      return overflow(*full, *full->limit->overflow, bytes);
    }
    void* pointer = keeps_pages ? nullptr : c10::alloc_cpu(bytes);
    if (pointer) {
      unpooled_.emplace(pointer, bytes);
    } else {
      pointer = (bytes <= kLargestSmallBlock ? small_ : large_).allocate(bytes);
    }
    if (!pointer) refuse(lock, bytes);
    count(static_cast<int64_t>(bytes));
    return pointer;
  }

  /// False if the memory is torch's own. That includes blocks from before the pool was installed,
  /// since oneDNN frees through whichever allocator is current.
  bool reclaim(void* pointer) {
    const std::scoped_lock lock(mutex_);
    std::optional<size_t> bytes = large_.free(pointer);
    if (!bytes) bytes = small_.free(pointer);
    if (!bytes) bytes = unmap(pointer);
    const bool pooled = bytes.has_value();
    if (!pooled) {
      if (const auto entry = unpooled_.extract(pointer)) bytes = entry.mapped();
      if (const auto entry = overflowed_.extract(pointer))
        count_in_meters(-static_cast<int64_t>(entry.mapped()), /*is_overflow=*/true);
    }
    count(-static_cast<int64_t>(bytes.value_or(0)));
    return pooled;
  }

  static void give_back(void* pointer) {
    if (!pointer) return;
    c10::profiledCPUMemoryReporter().Delete(pointer);
    if (!instance().reclaim(pointer) && !Spill::give_back(pointer)) c10::free_cpu(pointer);
  }

  std::mutex mutex_;
  Arena small_{size_t{1} << 30, /*huge_pages=*/false};
  Arena large_{size_t{64} << 30, /*huge_pages=*/true};
  std::unordered_map<void*, size_t> unpooled_;
  std::unordered_map<void*, size_t> mapped_;
  std::unordered_map<void*, size_t> overflowed_;
  int64_t live_ = 0;
  int64_t peak_ = 0;
  std::vector<std::atomic<int64_t>*> peaks_;
  std::vector<Meter::Account*> meters_;
};

}  // namespace

c10::Allocator& as_allocator() { return Pool::instance(); }
bool is_installed() { return c10::GetCPUAllocator() == &Pool::instance(); }
bool keeps_pages() { return Pool::instance().keeps_pages; }
void set_keeps_pages(bool keep) { Pool::instance().keeps_pages = keep; }
Stats stats() { return Pool::instance().stats(); }
void reset_peak() { Pool::instance().reset_peak(); }
bool has_counted(const void* pointer) {
  return Pool::instance().has_counted(const_cast<void*>(pointer));
}
c10::DataPtr allocate_untouched(size_t bytes) { return Pool::instance().allocate_untouched(bytes); }
PeakWatch::PeakWatch() { Pool::instance().add(peak_); }
PeakWatch::~PeakWatch() { Pool::instance().remove(peak_); }

void Limit::refuse(int64_t taken_bytes) const {
  C10_THROW_ERROR(
      OutOfMemoryError,
      c10::str("out of memory: tensors would hold ",
               format_bytes(static_cast<double>(budget_bytes - room_bytes + taken_bytes)),
               ", and the memory budget is ", format_bytes(static_cast<double>(budget_bytes)),
               "; raise the budget, or use a smaller batch"));
}

Meter::Meter(std::optional<Limit> limit) : account_{limit} { Pool::instance().add(account_); }
Meter::~Meter() { Pool::instance().remove(account_); }
Unmetered::Unmetered() { ++unmetered; }
Unmetered::~Unmetered() { --unmetered; }

void release_free_pages() {
  Pool::instance().release_free_pages();
  Spill::release_free_space();
#ifdef __GLIBC__
  malloc_trim(0);  // For the tensors from before the pool.
#endif
}

}  // namespace stoker::allocator::pool
