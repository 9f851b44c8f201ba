#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <utility>
#include <vector>

namespace stoker::allocator {

inline constexpr size_t kHugePage = size_t{2} << 20;

/// What stands behind an arena's addresses. Sizes are multiples of `kHugePage`.
class Pages {
 public:
  virtual ~Pages() = default;

  /// Address space that is not usable yet. Null if the system refuses it.
  virtual std::byte* reserve(size_t bytes) = 0;
  virtual void unreserve(std::byte* base, size_t bytes) = 0;

  /// Changes how much of a reservation is usable. False if the system refuses.
  virtual bool commit(std::byte* base, size_t before, size_t after) = 0;

  /// Says that the contents of a range, of any size, are no longer needed. It stays usable.
  virtual void discard(std::byte* begin, size_t bytes) = 0;
};

/// A best-fit allocator over reserved address space. Freed blocks merge with their neighbours and
/// keep their pages, so a repeated step causes no page faults even when its shapes change.
/// Not thread-safe.
class Arena {
 public:
  static constexpr size_t kAlignment = 64;

  /// Address space is reserved `reservation` bytes at a time, or as much as one block needs.
  Arena(size_t reservation, std::unique_ptr<Pages> pages);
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

  /// The huge pages that blocks have used since they were last given back, and those of them that
  /// no block uses now.
  size_t resident_bytes() const { return resident_pages_ * kHugePage; }
  size_t idle_bytes();

  /// Gives idle huge pages back, until no more than `bytes` are resident or none is left.
  void trim_to(size_t bytes);

 private:
  /// Reserved address space. Blocks tile [base, base + used); the last one is never free.
  struct Segment {
    std::byte* base;
    size_t capacity;
    size_t used = 0;
    size_t committed = 0;
    std::vector<bool> is_resident;  ///< For each huge page.
  };

  struct Block {
    size_t size;
    size_t requested;  ///< Zero while the block is free.
    size_t segment;
  };

  std::byte* take_hole(size_t size, size_t requested);
  std::byte* take_fresh(size_t size, size_t requested);
  bool reserve_segment(size_t least);
  void unreserve_empty_segments();
  void note_resident(std::byte* pointer, size_t size);
  /// Calls `visit(segment, page)`, last pages first, until that returns false.
  void for_each_idle_page(const auto& visit);

  size_t reservation_;
  std::unique_ptr<Pages> pages_;
  size_t resident_pages_ = 0;
  std::vector<Segment> segments_;
  std::map<std::byte*, Block> blocks_;
  std::set<std::pair<size_t, std::byte*>> holes_;  ///< Free blocks, by size and then address.
};

}  // namespace stoker::allocator
