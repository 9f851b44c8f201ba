#pragma once

// The stand-in GPU does its work at once. This keeps the order that a real one would promise for
// two streams, and counts each use of memory that would be left to chance there.

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <mutex>
#include <utility>

class Timeline {
 public:
  /// The work that one stream has been given so far.
  struct Moment {
    int stream = 0;
    int64_t time = 0;
  };

  Moment now(int stream) {
    const std::scoped_lock lock(mutex_);
    return {stream, seen_[stream][stream]};
  }

  void stream_waits(int stream, Moment moment) {
    const std::scoped_lock lock(mutex_);
    int64_t& seen = seen_[stream][moment.stream];
    seen = std::max(seen, moment.time);
  }

  void host_waits(Moment moment) {
    for (const int stream : {0, 1}) stream_waits(stream, moment);
  }

  /// torch may hand out memory that earlier work on the same stream still uses.
  void allocate(const void* block, int stream) {
    const std::scoped_lock lock(mutex_);
    (blocks_[block] = {stream}).last_use[stream] = seen_[stream][stream];
  }

  void use(const void* block, int stream) {
    const std::scoped_lock lock(mutex_);
    const auto found = blocks_.find(block);
    if (found == blocks_.end()) return;
    if (is_unordered(found->second, stream)) ++races_;
    found->second.last_use[stream] = ++seen_[stream][stream];
  }

  /// The allocator then waits for the other stream by itself.
  void record_stream(const void* block) {
    const std::scoped_lock lock(mutex_);
    blocks_.at(block).is_recorded = true;
  }

  void free(const void* address) {
    const std::scoped_lock lock(mutex_);
    const Block block = blocks_.extract(address).mapped();
    if (!block.is_recorded && is_unordered(block, block.home)) ++races_;
  }

  int64_t take_races() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(races_, 0);
  }

 private:
  struct Block {
    int home = 0;
    std::array<int64_t, 2> last_use{};
    bool is_recorded = false;
  };

  bool is_unordered(const Block& block, int stream) const {
    return block.last_use[1 - stream] > seen_[stream][1 - stream];
  }

  std::mutex mutex_;
  std::array<std::array<int64_t, 2>, 2> seen_{};  ///< Of the second stream's work, by the first.
  std::map<const void*, Block> blocks_;
  int64_t races_ = 0;
};
