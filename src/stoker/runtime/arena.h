#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <set>
#include <utility>
#include <vector>

namespace stoker::runtime {

/// A best-fit allocator over reserved address space. Freed blocks merge with their neighbours and
/// keep their pages, so a repeated step causes no page faults even when its shapes change.
/// Not thread-safe.
class Arena {
 public:
  static constexpr size_t kAlignment = 64;

  /// Address space is reserved `reservation` bytes at a time, or as much as one block needs.
  Arena(size_t reservation, bool huge_pages);
  ~Arena();
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;

  /// Null if the system refuses the memory.
  void* allocate(size_t bytes);

  /// The size that was asked for, or nothing if the block is not this arena's.
  std::optional<size_t> free(void* pointer);

  bool holds(void* pointer) const { return blocks_.contains(static_cast<std::byte*>(pointer)); }

  /// Gives the pages of free blocks back to the system.
  void release_free_pages();

  /// The address space in use, holes included: a bound on the arena's resident memory.
  size_t footprint() const;

 private:
  /// Reserved address space. Blocks tile [base, base + used); the last one is never free.
  struct Segment {
    std::byte* base;
    size_t capacity;
    size_t used = 0;
    size_t committed = 0;
  };

  struct Block {
    size_t size;
    size_t requested;  ///< Zero while the block is free.
    size_t segment;
  };

  std::byte* take_hole(size_t size, size_t requested);
  std::byte* take_fresh(size_t size, size_t requested);
  bool reserve_segment(size_t least);

  size_t reservation_;
  bool huge_pages_;
  std::vector<Segment> segments_;
  std::map<std::byte*, Block> blocks_;
  std::set<std::pair<size_t, std::byte*>> holes_;  ///< Free blocks, by size and then address.
};

}  // namespace stoker::runtime
