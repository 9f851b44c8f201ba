#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <random>
#include <vector>

#include "stoker/allocator/arena.h"

namespace stoker::allocator {
namespace {

constexpr size_t kMebibyte = size_t{1} << 20;

TEST(Arena, LiveBlocksAreAlignedAndNeverOverlap) {
  struct Live {
    unsigned char* data;
    size_t size;
    unsigned char mark;
  };
  Arena arena(kMebibyte, /*huge_pages=*/false);  // Small, so that it needs several segments.
  std::mt19937 random(1);                        // NOLINT(bugprone-random-generator-seed)
  std::vector<Live> live;
  for (int step = 0; step < 4000; ++step) {
    if (live.size() < 100 || random() % 2 == 0) {
      const size_t size = 1 + random() % (size_t{1} << (random() % 24));
      auto* data = static_cast<unsigned char*>(arena.allocate(size));
      ASSERT_EQ(reinterpret_cast<uintptr_t>(data) % Arena::kAlignment, 0U);
      live.push_back({data, size, static_cast<unsigned char>(step % 255 + 1)});
      std::memset(data, live.back().mark, size);
      continue;
    }
    std::swap(live[random() % live.size()], live.back());
    const auto [data, size, mark] = live.back();
    live.pop_back();
    ASSERT_TRUE(data[0] == mark && std::memcmp(data, data + 1, size - 1) == 0);
    ASSERT_EQ(arena.free(data), size);
    if (step % 500 == 0) arena.release_free_pages();
  }
  for (const Live& block : live) arena.free(block.data);
  arena.release_free_pages();
  EXPECT_EQ(arena.footprint(), 0U);
}

TEST(Arena, FreedNeighboursMergeIntoOneHole) {
  Arena arena(64 * kMebibyte, false);
  void* first = arena.allocate(kMebibyte);
  void* second = arena.allocate(kMebibyte);
  void* third = arena.allocate(kMebibyte);
  arena.allocate(1);
  for (void* block : {first, third, second}) arena.free(block);
  EXPECT_EQ(arena.allocate(3 * kMebibyte), first);
}

TEST(Arena, ChangingShapesNeedNoMoreThanTheLargest) {
  Arena arena(1024 * kMebibyte, false);
  for (const size_t length : {40, 56, 33, 64, 17, 63, 50}) {
    std::vector<void*> step(20);
    std::ranges::generate(step, [&] { return arena.allocate(length * kMebibyte / 64); });
    for (void* block : step) arena.free(block);
  }
  EXPECT_EQ(arena.footprint(), 20 * kMebibyte);
}

TEST(Arena, SegmentsThatHaveBecomeTooSmallAreGivenBack) {
  Arena arena(kMebibyte, false);
  void* first = arena.allocate(70 * kMebibyte);
  void* kept = arena.allocate(72 * kMebibyte);
  arena.free(first);
  for (size_t size = 80; size <= 200; size += 10) arena.free(arena.allocate(size * kMebibyte));
  EXPECT_EQ(arena.footprint(), (72 + 200) * kMebibyte);
  EXPECT_EQ(arena.resident_bytes(), (72 + 200) * kMebibyte);
  EXPECT_EQ(arena.free(kept), 72 * kMebibyte);
  EXPECT_EQ(arena.allocate(72 * kMebibyte), kept);
}

TEST(Arena, RefusesWhatItCannotHaveOrDoesNotOwn) {
  Arena arena(kMebibyte, false);
  int foreign = 0;
  EXPECT_EQ(arena.allocate(size_t{1} << 60), nullptr);
  EXPECT_EQ(arena.allocate(SIZE_MAX), nullptr);
  EXPECT_EQ(arena.free(&foreign), std::nullopt);
}

TEST(Arena, GivesBackOnlyIdlePagesAndNoMoreThanAsked) {
  Arena arena(size_t{64} << 20, /*huge_pages=*/false);
  std::vector<char*> blocks;
  for (int i = 0; i < 4; ++i) {
    blocks.push_back(static_cast<char*>(arena.allocate(2 * kHugePage)));
    std::fill_n(blocks.back(), 2 * kHugePage, 7);
  }
  arena.free(blocks[1]);
  arena.free(blocks[3]);
  EXPECT_EQ(arena.idle_bytes(), 4 * kHugePage);
  arena.trim_to(5 * kHugePage);
  EXPECT_EQ(arena.resident_bytes(), 5 * kHugePage);
  arena.trim_to(0);
  EXPECT_EQ(arena.resident_bytes(), 4 * kHugePage);
  for (const char* kept : {blocks[0], blocks[2]}) {
    EXPECT_EQ(std::count(kept, kept + 2 * kHugePage, 7), 2 * kHugePage);
  }
}

}  // namespace
}  // namespace stoker::allocator
