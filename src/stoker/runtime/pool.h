#pragma once

#include <atomic>
#include <cstdint>

/// The process's CPU memory pool. Once installed, it serves every new CPU tensor, on any thread and
/// in forked children, and it is never destroyed.
namespace stoker::runtime::pool {

struct Stats {
  int64_t live_bytes = 0;  ///< Exactly what live tensors asked for, since installation.
  int64_t peak_bytes = 0;  ///< The most `live_bytes` has been since `reset_peak`.
  int64_t held_bytes = 0;  ///< What the pool has taken from the system, at most.
};

/// Makes the pool torch's CPU allocator. Later calls do nothing.
void install();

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

/// Gives the pages that no tensor uses back to the system.
void release_free_pages();

}  // namespace stoker::runtime::pool
