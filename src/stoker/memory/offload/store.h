#pragma once

#include <ATen/core/Tensor.h>
#include <sys/types.h>

#include <atomic>
#include <memory>
#include <optional>
#include <vector>

#include "stoker/allocator/spill.h"
#include "stoker/core/worker.h"
#include "stoker/memory.h"

namespace stoker::memory {

/// A copy that may still be under way. It keeps both ends alive, and waits before it lets them go.
class Transfer {
 public:
  Transfer() = default;
  /// Posts `copy` to the worker.
  Transfer(Worker& worker, std::function<void()> copy);
  ~Transfer();
  Transfer(Transfer&&) = default;
  Transfer& operator=(Transfer&& other) noexcept;

  /// Throws if the copy failed. A child of fork() makes the copy itself.
  void wait();

 private:
  std::function<void()> copy_;
  pid_t process_ = 0;
  std::future<void> done_;
};

/// Bytes that wait off the device, in order. Each chunk is a flat tensor of bytes.
using Chunks = std::vector<at::Tensor>;

/// Where a device's tensors wait: for a GPU, RAM and then the disk; for the CPU, the disk.
class OffloadStore {
 public:
  struct Options {
    std::optional<Path> spill_dir;
    bool pin_memory = true;
    /// What a GPU may put in RAM. By default, three quarters of what is available.
    std::optional<int64_t> ram_bytes;
  };

  /// Throws a FileError if the spill directory cannot be used.
  OffloadStore(c10::Device device, const Options& options);

  /// One chunk. It counts `footprint` times against the RAM, for what will be made beside it.
  /// One that has been counted already goes to the disk if anything else has.
  c10::DataPtr allocate(int64_t bytes, int footprint = 1);

  /// Several chunks, where pinning one would waste memory.
  Chunks allocate_chunks(int64_t bytes);

  enum class Direction { to_device, from_device };

  /// Copies between flat bytes on the device and `chunks`, at once or beside the computation.
  void copy(Direction direction, const at::Tensor& on_device, const Chunks& chunks);
  Transfer start_copy(Direction direction, const at::Tensor& on_device, const Chunks& chunks);

  c10::Device device() const { return device_; }
  allocator::Spill& spill() const { return *spill_; }
  OffloadTraffic traffic() const { return {to_device_, from_device_, overlapped_}; }

  /// "RAM and then '/tmp'".
  std::string describe() const;
  std::string describe_traffic() const;

 private:
  bool has_ram_for(int64_t bytes) const { return *ram_used_ + bytes <= ram_bytes_; }

  c10::Device device_;
  allocator::Spill* spill_;
  bool pins_;
  int64_t ram_bytes_ = 0;
  std::shared_ptr<std::atomic<int64_t>> ram_used_ = std::make_shared<std::atomic<int64_t>>();
  std::atomic<int64_t> to_device_ = 0;
  std::atomic<int64_t> from_device_ = 0;
  std::atomic<int64_t> overlapped_ = 0;
  std::optional<c10::Stream> side_stream_;
  Worker copier_;
};

}  // namespace stoker::memory
