#pragma once

#include <cstddef>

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

/// Ordinary memory.
class AnonymousPages final : public Pages {
 public:
  explicit AnonymousPages(bool huge) : huge_(huge) {}

  std::byte* reserve(size_t bytes) override;
  void unreserve(std::byte* base, size_t bytes) override;
  bool commit(std::byte* base, size_t before, size_t after) override;
  void discard(std::byte* begin, size_t bytes) override;

 private:
  bool huge_;
};

}  // namespace stoker::allocator
