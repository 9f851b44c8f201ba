#pragma once

#include <c10/core/Allocator.h>

#include <atomic>
#include <cstdint>
#include <optional>
#include <thread>

#include "stoker/allocator/spill.h"

/// The process's CPU memory pool. Once installed, it serves every new CPU tensor, on any thread and
/// in forked children, and it is never destroyed.
namespace stoker::allocator::pool {

struct Stats {
  int64_t live_bytes = 0;  ///< Exactly what live tensors asked for, since installation.
  int64_t peak_bytes = 0;  ///< The most `live_bytes` has been since `reset_peak`.
  int64_t held_bytes = 0;  ///< What the pool has taken from the system, at most.
};

/// What `dispatch::install_pool` gives to torch.
c10::Allocator& as_allocator();

/// False if the program has installed an allocator of its own, which is then left in place.
bool is_installed();

/// Whether the pool keeps pages. When it does not, it only counts, and torch's own allocator gives
/// the memory. It starts on unless the environment has STOKER_POOL=0.
bool keeps_pages();
void set_keeps_pages(bool keep);

Stats stats();
void reset_peak();

/// Whether this is the start of a block that `live_bytes` counts.
bool has_counted(const void* pointer);

/// A peak of `live_bytes` of its own, from when it was made.
class PeakWatch {
 public:
  PeakWatch();
  ~PeakWatch();
  PeakWatch(const PeakWatch&) = delete;
  PeakWatch& operator=(const PeakWatch&) = delete;

  int64_t peak_bytes() const { return peak_; }

 private:
  std::atomic<int64_t> peak_ = 0;
};

/// What a run may still take, and the whole budget, which errors name.
struct Limit {
  int64_t room_bytes = 0;
  int64_t budget_bytes = 0;
  Spill* overflow = nullptr;  ///< If there is one, a tensor that does not fit is made there.

  /// Throws c10::OutOfMemoryError.
  [[noreturn]] void refuse(int64_t taken_bytes) const;
};

/// Counts what the thread that made it, with torch's helper threads, takes less what they free.
/// A loader's threads and forked children are left out.
///
/// With a limit, that thread is refused a tensor which would go past it, and the pool holds on to
/// no more pages than the limit needs. A tensor that overflows to the disk still counts.
class Meter {
 public:
  /// What the pool keeps up to date for a meter.
  struct Account {
    std::optional<Limit> limit;
    std::thread::id thread = std::this_thread::get_id();
    size_t most_resident = 0;
    std::atomic<int64_t> bytes = 0;
    std::atomic<int64_t> peak = 0;
    int64_t overflow_bytes = 0;  ///< The part of `bytes` that is on the disk.
    std::optional<UnmapGuard> unmapping;
  };

  explicit Meter(std::optional<Limit> limit = std::nullopt);
  ~Meter();
  Meter(const Meter&) = delete;
  Meter& operator=(const Meter&) = delete;

  int64_t bytes() const { return account_.bytes; }

  /// The most that `bytes` has been since the last call.
  int64_t take_peak() { return account_.peak.exchange(account_.bytes); }

 private:
  Account account_;
};

/// While it lives, meters pass over this thread.
class Unmetered {
 public:
  Unmetered();
  ~Unmetered();
  Unmetered(const Unmetered&) = delete;
  Unmetered& operator=(const Unmetered&) = delete;
};

/// Zeros in small pages of their own, each of which takes memory only once it is written to. They
/// are counted in full.
c10::DataPtr allocate_untouched(size_t bytes);

/// Gives the pages that no tensor uses back to the system.
void release_free_pages();

}  // namespace stoker::allocator::pool
