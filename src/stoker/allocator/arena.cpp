#include "stoker/allocator/arena.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <limits>

#include "stoker/kernels/job.h"

namespace stoker::allocator {
namespace {

using kernels::round_up;

/// Reserved address space is free, unless `ulimit -v` counts it.
bool address_space_is_limited() {
  rlimit limit{};
  return getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
}

size_t distance_to_multiple(const std::byte* pointer, size_t multiple) {
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  return round_up(address, multiple) - address;
}

/// Ordinary memory.
class AnonymousPages final : public Pages {
 public:
  explicit AnonymousPages(bool huge) : huge_(huge) {}

  std::byte* reserve(size_t bytes) override {
    void* mapped = mmap(nullptr, bytes + kHugePage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED) return nullptr;
    auto* start = static_cast<std::byte*>(mapped);
    const size_t lead = distance_to_multiple(start, kHugePage);
    if (lead > 0) munmap(start, lead);
    munmap(start + lead + bytes, kHugePage - lead);
    if (huge_) madvise(start + lead, bytes, MADV_HUGEPAGE);
    return start + lead;
  }

  void unreserve(std::byte* base, size_t bytes) override { munmap(base, bytes); }

  bool commit(std::byte* base, size_t before, size_t after) override {
    // This is where the system may refuse, as it would refuse malloc.
    if (after > before) return mprotect(base + before, after - before, PROT_READ | PROT_WRITE) == 0;
    return mprotect(base + after, before - after, PROT_NONE) == 0;
  }

  void discard(std::byte* begin, size_t bytes) override {
    static const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
    const size_t lead = distance_to_multiple(begin, page);
    if (bytes >= lead + page) madvise(begin + lead, (bytes - lead) / page * page, MADV_DONTNEED);
  }

 private:
  bool huge_;
};

}  // namespace

Arena::Arena(size_t reservation, std::unique_ptr<Pages> pages)
    : reservation_(reservation), pages_(std::move(pages)) {}

Arena::Arena(size_t reservation, bool huge_pages)
    : Arena(reservation, std::make_unique<AnonymousPages>(huge_pages)) {}

Arena::~Arena() {
  for (const Segment& segment : segments_) pages_->unreserve(segment.base, segment.capacity);
}

void* Arena::allocate(size_t bytes) {
  if (bytes == 0 || bytes > std::numeric_limits<size_t>::max() / 2) return nullptr;
  const size_t size = round_up(bytes, kAlignment);
  std::byte* pointer = take_hole(size, bytes);
  if (!pointer) pointer = take_fresh(size, bytes);
  if (pointer) note_resident(pointer, size);
  return pointer;
}

void Arena::note_resident(std::byte* pointer, size_t size) {
  for (Segment& segment : segments_) {
    if (pointer < segment.base || pointer >= segment.base + segment.capacity) continue;
    const size_t start = pointer - segment.base;
    for (size_t page = start / kHugePage; page * kHugePage < start + size; ++page) {
      resident_pages_ += !segment.is_resident[page];
      segment.is_resident[page] = true;
    }
  }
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
  if (is_new) {
    // They are too small, and would pile up as blocks grow.
    unreserve_empty_segments();
    index = segments_.size();
    if (!reserve_segment(size)) return nullptr;
  }

  Segment& segment = segments_[index];
  if (const size_t needed = round_up(segment.used + size, kHugePage); needed > segment.committed) {
    if (!pages_->commit(segment.base, segment.committed, needed)) {
      if (is_new) {
        pages_->unreserve(segment.base, segment.capacity);
        segments_.pop_back();
      }
      return nullptr;
    }
    segment.committed = needed;
    segment.is_resident.resize(needed / kHugePage);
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
    if (std::byte* base = pages_->reserve(capacity)) {
      segments_.push_back({base, capacity});
      return true;
    }
  }
  return false;
}

void Arena::unreserve_empty_segments() {
  for (size_t index = segments_.size(); index-- > 0;) {
    const Segment& segment = segments_[index];
    if (segment.used > 0) continue;
    resident_pages_ -= std::ranges::count(segment.is_resident, true);
    pages_->unreserve(segment.base, segment.capacity);
    segments_.erase(segments_.begin() + static_cast<std::ptrdiff_t>(index));
    for (auto& [pointer, block] : blocks_) block.segment -= block.segment > index;
  }
}

std::optional<size_t> Arena::free(void* pointer) {
  auto block = blocks_.find(static_cast<std::byte*>(pointer));
  if (block == blocks_.end()) return std::nullopt;
  const size_t requested = std::exchange(block->second.requested, 0);
  const size_t index = block->second.segment;
  const auto is_hole = [&](auto other) {
    return other != blocks_.end() && other->second.requested == 0 && other->second.segment == index;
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
  Segment& segment = segments_[index];
  if (block->first + block->second.size == segment.base + segment.used) {
    segment.used -= block->second.size;
    blocks_.erase(block);
  } else {
    holes_.emplace(block->second.size, block->first);
  }
  return requested;
}

void Arena::for_each_idle_page(const auto& visit) {
  const auto visit_range = [&](Segment& segment, size_t begin, size_t end) {
    for (size_t page = end / kHugePage; page > kernels::divide_up(begin, kHugePage); --page) {
      if (segment.is_resident[page - 1] && !visit(segment, page - 1)) return false;
    }
    return true;
  };
  for (Segment& segment : segments_) {
    if (!visit_range(segment, segment.used, segment.committed)) return;
  }
  // Best fit comes to the largest holes last.
  for (auto hole = holes_.rbegin(); hole != holes_.rend() && hole->first >= kHugePage; ++hole) {
    Segment& segment = segments_[blocks_.at(hole->second).segment];
    const size_t begin = hole->second - segment.base;
    if (!visit_range(segment, begin, begin + hole->first)) return;
  }
}

size_t Arena::idle_bytes() {
  size_t bytes = 0;
  for_each_idle_page([&](const Segment& /*segment*/, size_t /*page*/) {
    bytes += kHugePage;
    return true;
  });
  return bytes;
}

void Arena::trim_to(size_t bytes) {
  if (resident_bytes() <= bytes) return;
  for_each_idle_page([&](Segment& segment, size_t page) {
    pages_->discard(segment.base + page * kHugePage, kHugePage);
    segment.is_resident[page] = false;
    --resident_pages_;
    return resident_bytes() > bytes;
  });
}

void Arena::release_free_pages() {
  trim_to(0);
  if (address_space_is_limited()) unreserve_empty_segments();
  for (const auto& [size, pointer] : holes_) pages_->discard(pointer, size);
  for (Segment& segment : segments_) {
    const size_t kept = round_up(segment.used, kHugePage);
    pages_->discard(segment.base + segment.used, kept - segment.used);
    if (pages_->commit(segment.base, segment.committed, kept)) segment.committed = kept;
  }
}

size_t Arena::footprint() const {
  size_t total = 0;
  for (const Segment& segment : segments_) total += segment.committed;
  return total;
}

}  // namespace stoker::allocator
