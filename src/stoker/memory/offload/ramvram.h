#pragma once

#include <list>
#include <unordered_map>

#include "stoker/memory/offload/options.h"
#include "stoker/memory/tensor_metadata.h"

namespace stoker {

/// A store of tensors that keeps the most recently used on the device, up to a limit, and the rest
/// in a slower tier. An unknown id throws c10::IndexError. One thread at a time may use it.
class RAMVRAM {
 public:
  struct Stats {
    int64_t on_device = 0;
    int64_t offloaded = 0;
    int64_t device_bytes = 0;
    int64_t offloaded_bytes = 0;
    int64_t limit_bytes = 0;
    int64_t offloads = 0;
    int64_t restores = 0;
  };

  explicit RAMVRAM(const OffloadOptions& options = {});

  /// Keeps a detached copy. One that is larger than the limit goes straight to the slower tier.
  int64_t store(const at::Tensor& tensor);

  /// The stored tensor itself, on the device. Changes to it are kept until it is next offloaded.
  /// Throws c10::OutOfMemoryError if it is larger than the limit.
  at::Tensor get(int64_t id);

  void offload(int64_t id);
  void restore(int64_t id) { get(id); }
  void remove(int64_t id);
  void clear();

  /// The id of the least recently used, or nothing if none was on the device.
  std::optional<int64_t> offload_oldest();

  bool contains(int64_t id) const { return entries_.contains(id); }
  const Stats& stats() const { return stats_; }

  /// What is on the device, in percent of the budget, or without one, of the device's memory.
  double usage() const;

  std::string report() const;

 private:
  struct Entry {
    memory::TensorMetadata geometry;
    int64_t bytes;
    at::Tensor tensor;  ///< Undefined while it is offloaded.
    memory::Parked parked;
    std::list<int64_t>::iterator use;
  };

  Entry& entry_of(int64_t id);
  memory::Parked park(const at::Tensor& dense);
  void make_room(int64_t bytes);
  void count(const Entry& entry, int sign);

  memory::Tiers tiers_;
  std::unordered_map<int64_t, Entry> entries_;
  std::list<int64_t> uses_;  ///< Of those on the device, oldest first.
  Stats stats_;
  int64_t next_id_ = 1;
};

}  // namespace stoker
