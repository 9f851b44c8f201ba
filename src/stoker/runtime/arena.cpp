#include "stoker/runtime/arena.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <limits>

#include "stoker/kernels/job.h"

namespace stoker::runtime {
namespace {

using kernels::round_up;

constexpr size_t kHugePage = size_t{2} << 20;

/// Reserved address space is free, unless `ulimit -v` counts it.
bool address_space_is_limited() {
  rlimit limit{};
  return getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
}

size_t distance_to_multiple(const std::byte* pointer, size_t multiple) {
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  return round_up(address, multiple) - address;
}

std::byte* reserve_aligned(size_t bytes) {
  void* mapped = mmap(nullptr, bytes + kHugePage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  auto* start = static_cast<std::byte*>(mapped);
  const size_t lead = distance_to_multiple(start, kHugePage);
  if (lead > 0) munmap(start, lead);
  munmap(start + lead + bytes, kHugePage - lead);
  return start + lead;
}

void release_pages(std::byte* begin, size_t size) {
  static const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  const size_t lead = distance_to_multiple(begin, page);
  if (size >= lead + page) madvise(begin + lead, (size - lead) / page * page, MADV_DONTNEED);
}

}  // namespace

Arena::Arena(size_t reservation, bool huge_pages)
    : reservation_(reservation), huge_pages_(huge_pages) {}

Arena::~Arena() {
  for (const Segment& segment : segments_) munmap(segment.base, segment.capacity);
}

void* Arena::allocate(size_t bytes) {
  if (bytes == 0 || bytes > std::numeric_limits<size_t>::max() / 2) return nullptr;
  const size_t size = round_up(bytes, kAlignment);
  std::byte* pointer = take_hole(size, bytes);
  return pointer ? pointer : take_fresh(size, bytes);
}

std::byte* Arena::take_hole(size_t size, size_t requested) {
  const auto hole = holes_.lower_bound({size, nullptr});
  if (hole == holes_.end()) return nullptr;
  const auto [hole_size, pointer] = *hole;
  const auto block = blocks_.find(pointer);
  if (hole_size > size) {
    blocks_.emplace_hint(std::next(block), pointer + size,
                         Block{hole_size - size, 0, block->second.segment});
    holes_.emplace(hole_size - size, pointer + size);
  }
  holes_.erase(hole);
  block->second.size = size;
  block->second.requested = requested;
  return pointer;
}

std::byte* Arena::take_fresh(size_t size, size_t requested) {
  size_t index = 0;
  while (index < segments_.size() && segments_[index].capacity - segments_[index].used < size) {
    ++index;
  }
  const bool is_new = index == segments_.size();
  if (is_new && !reserve_segment(size)) return nullptr;

  Segment& segment = segments_[index];
  if (const size_t needed = round_up(segment.used + size, kHugePage); needed > segment.committed) {
    // This is where the system may refuse, as it would refuse malloc.
    if (mprotect(segment.base + segment.committed, needed - segment.committed,
                 PROT_READ | PROT_WRITE) != 0) {
      if (is_new) {
        munmap(segment.base, segment.capacity);
        segments_.pop_back();
      }
      return nullptr;
    }
    segment.committed = needed;
  }
  std::byte* pointer = segment.base + segment.used;
  blocks_.emplace(pointer, Block{size, requested, index});
  segment.used += size;
  return pointer;
}

bool Arena::reserve_segment(size_t least) {
  const size_t modest = round_up(std::max(least, 32 * kHugePage), kHugePage);
  const size_t generous = address_space_is_limited() ? modest : std::max(modest, reservation_);
  for (const size_t capacity : {round_up(generous, kHugePage), modest}) {
    if (std::byte* base = reserve_aligned(capacity)) {
      if (huge_pages_) madvise(base, capacity, MADV_HUGEPAGE);
      segments_.push_back({base, capacity});
      return true;
    }
  }
  return false;
}

std::optional<size_t> Arena::free(void* pointer) {
  auto block = blocks_.find(static_cast<std::byte*>(pointer));
  if (block == blocks_.end()) return std::nullopt;
  const size_t requested = std::exchange(block->second.requested, 0);
  const size_t home = block->second.segment;
  const auto is_hole = [&](auto other) {
    return other != blocks_.end() && other->second.requested == 0 && other->second.segment == home;
  };

  if (const auto next = std::next(block); is_hole(next)) {
    holes_.erase({next->second.size, next->first});
    block->second.size += next->second.size;
    blocks_.erase(next);
  }
  if (block != blocks_.begin() && is_hole(std::prev(block))) {
    const auto previous = std::prev(block);
    holes_.erase({previous->second.size, previous->first});
    previous->second.size += block->second.size;
    blocks_.erase(block);
    block = previous;
  }
  Segment& segment = segments_[home];
  if (block->first + block->second.size == segment.base + segment.used) {
    segment.used -= block->second.size;
    blocks_.erase(block);
  } else {
    holes_.emplace(block->second.size, block->first);
  }
  return requested;
}

void Arena::release_free_pages() {
  for (const auto& [size, pointer] : holes_) release_pages(pointer, size);
  for (Segment& segment : segments_) {
    release_pages(segment.base + segment.used, segment.committed - segment.used);
    const size_t kept = round_up(segment.used, kHugePage);
    if (mprotect(segment.base + kept, segment.committed - kept, PROT_NONE) == 0) {
      segment.committed = kept;
    }
  }
}

size_t Arena::footprint() const {
  size_t total = 0;
  for (const Segment& segment : segments_) total += segment.committed;
  return total;
}

}  // namespace stoker::runtime
