#include "stoker/memory/offload/store.h"

#include <ATen/Context.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <unistd.h>

#include <bit>

#include "stoker/dispatch/op_observer.h"
#include "stoker/hardware.h"
#include "stoker/hardware/device.h"
#include "stoker/hardware/launcher.h"
#include "stoker/memory/plan/budget.h"
#include "stoker/memory/tensor_metadata.h"

namespace stoker::memory {
namespace {

using allocator::Spill;

/// torch rounds each pinned allocation up to a power of two.
bool wastes_little_if_pinned(int64_t bytes) {
  const auto waste = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(bytes))) - bytes;
  return waste <= std::max<int64_t>(bytes / 32, int64_t{64} << 10);
}

/// An allocation in RAM, and its share of the store's allowance.
struct InRam {
  ~InRam() { *used -= charge; }

  c10::DataPtr memory;
  std::shared_ptr<std::atomic<int64_t>> used;
  int64_t charge;
};

void copy_bytes(const at::Tensor& to, const at::Tensor& from) {
  if (to.is_cpu() && from.is_cpu()) {
    return Spill::copy(to.mutable_data_ptr(), from.const_data_ptr(), to.nbytes());
  }
  const allocator::UnmapGuard in_case_of_disk;
  const at::AutoDispatchBelowADInplaceOrView unseen_by_autograd;
  const dispatch::NoObserversGuard nor_by_undo_logs;
  to.copy_(from);
}

void copy_chunks(OffloadStore::Direction direction, const at::Tensor& on_device,
                 const Chunks& chunks) {
  int64_t first = on_device.storage_offset();
  for (const at::Tensor& chunk : chunks) {
    const at::Tensor part = bytes_of(on_device.storage(), first, chunk.numel());
    direction == OffloadStore::Direction::to_device ? copy_bytes(part, chunk)
                                                    : copy_bytes(chunk, part);
    first += chunk.numel();
  }
}

}  // namespace

Transfer::Transfer(Worker& worker, std::function<void()> copy)
    : copy_(std::move(copy)), process_(getpid()), done_(worker.post(copy_)) {}

Transfer::~Transfer() {
  if (done_.valid()) done_.wait();
}

Transfer& Transfer::operator=(Transfer&& other) noexcept {
  std::swap(done_, other.done_);
  std::swap(copy_, other.copy_);
  std::swap(process_, other.process_);
  return *this;
}

void Transfer::wait() {
  const std::function<void()> copy = std::exchange(copy_, nullptr);
  std::future<void> done = std::move(done_);
  if (done.valid()) process_ == getpid() ? done.get() : copy();
}

OffloadStore::OffloadStore(c10::Device device, const Options& options)
    : device_(device),
      spill_(&Spill::in(options.spill_dir)),
      pins_(options.pin_memory && !device.is_cpu()) {
  if (device.is_cpu()) return;
  start_device(device);
  // The machine's other ranks see the same free memory.
  ram_bytes_ =
      options.ram_bytes.value_or(memory_of(c10::kCPU).free_bytes / 4 * 3 / launched_on_machine());
  // MPS has one stream.
  const c10::impl::VirtualGuardImpl streams(device.type());
  side_stream_ =
      device.is_mps() ? streams.getStream(device) : streams.getStreamFromGlobalPool(device);
}

c10::DataPtr OffloadStore::allocate(int64_t bytes, int footprint) {
  const bool is_for_ram = footprint == 0 ? spill_->live_bytes() == 0 && !device_.is_cpu()
                                         : has_ram_for(bytes * footprint);
  if (!is_for_ram) return spill_->allocate(bytes);
  const allocator::SpillGuard in_ram(nullptr);
  c10::Allocator* const allocator =
      pins_ && wastes_little_if_pinned(bytes)
          ? at::globalContext().getPinnedMemoryAllocator(device_.type())
          : c10::GetCPUAllocator();
  auto* block = new InRam{allocator->allocate(bytes), ram_used_, bytes * footprint};
  *ram_used_ += block->charge;
  return {block->memory.get(), block, [](void* owned) { delete static_cast<InRam*>(owned); },
          c10::kCPU};
}

Chunks OffloadStore::allocate_chunks(int64_t bytes) {
  const bool is_pinned = pins_ && has_ram_for(bytes);
  Chunks chunks;
  while (bytes > 0) {
    const int64_t size = !is_pinned || wastes_little_if_pinned(bytes)
                             ? bytes
                             : static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(bytes)));
    chunks.push_back(bytes_of(c10::Storage(c10::Storage::use_byte_size_t(), size, allocate(size))));
    bytes -= size;
  }
  return chunks;
}

void OffloadStore::copy(Direction direction, const at::Tensor& on_device, const Chunks& chunks) {
  (direction == Direction::to_device ? to_device_ : from_device_) += on_device.numel();
  copy_chunks(direction, on_device, chunks);
}

Transfer OffloadStore::start_copy(Direction direction, const at::Tensor& on_device,
                                  const Chunks& chunks) {
  (direction == Direction::to_device ? to_device_ : from_device_) += on_device.numel();
  overlapped_ += on_device.numel();
  // The device's memory may still be in use by work that is queued on the caller's stream.
  std::shared_ptr<c10::Event> queued;
  if (side_stream_) {
    queued = std::make_shared<c10::Event>(device_.type());
    queued->record(current_stream(device_));
  }
  const auto copy = [=, stream = side_stream_] {
    const c10::OptionalStreamGuard aside(stream);
    if (stream) queued->block(*stream);
    copy_chunks(direction, on_device, chunks);
  };
  return {copier_, copy};
}

std::string OffloadStore::describe() const {
  return (device_.is_cpu() ? "" : "RAM and then ") + io::quoted(spill_->directory());
}

std::string OffloadStore::describe_traffic() const {
  return c10::str("copied ", in_units(from_device_), " to ", describe(), " and ",
                  in_units(to_device_), " back, of which ", in_units(overlapped_),
                  " beside the computation");
}

}  // namespace stoker::memory
