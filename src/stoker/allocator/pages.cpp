#include "stoker/allocator/pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>

#include "stoker/kernels/job.h"

namespace stoker::allocator {
namespace {

size_t distance_to_multiple(const std::byte* pointer, size_t multiple) {
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  return kernels::round_up(address, multiple) - address;
}

}  // namespace

std::byte* AnonymousPages::reserve(size_t bytes) {
  void* mapped = mmap(nullptr, bytes + kHugePage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  auto* start = static_cast<std::byte*>(mapped);
  const size_t lead = distance_to_multiple(start, kHugePage);
  if (lead > 0) munmap(start, lead);
  munmap(start + lead + bytes, kHugePage - lead);
  if (huge_) madvise(start + lead, bytes, MADV_HUGEPAGE);
  return start + lead;
}

void AnonymousPages::unreserve(std::byte* base, size_t bytes) { munmap(base, bytes); }

bool AnonymousPages::commit(std::byte* base, size_t before, size_t after) {
  // This is where the system may refuse, as it would refuse malloc.
  if (after > before) return mprotect(base + before, after - before, PROT_READ | PROT_WRITE) == 0;
  return mprotect(base + after, before - after, PROT_NONE) == 0;
}

void AnonymousPages::discard(std::byte* begin, size_t bytes) {
  static const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  const size_t lead = distance_to_multiple(begin, page);
  if (bytes >= lead + page) madvise(begin + lead, (bytes - lead) / page * page, MADV_DONTNEED);
}

}  // namespace stoker::allocator
