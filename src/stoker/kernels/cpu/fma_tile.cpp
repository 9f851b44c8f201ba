#include "stoker/kernels/cpu/fma_tile.h"

#include "stoker/kernels/cpu/vector_tile.h"

namespace stoker::kernels::inline STOKER_ISA {
namespace {

struct Fma {
  static Vec multiply_add(Vec sums, float a, Vec b) { return sums + a * b; }
};

class FmaTile final : public Tile {
 public:
  constexpr FmaTile()
      : Tile({.rows = kTileRows, .columns = kTileColumns, .max_depth = kMaxVectorDepth}) {}

  void pack(const Runs& from, Interval rows, Interval columns, const Panels& to) const override {
    pack_floats(from, rows, columns, to);
  }
  void multiply(const TileMatmul& matmul) const override { multiply_by_vectors<Fma>(matmul); }
  void multiply(const Band& band, Interval columns, PrefetchQueue& ahead) const override {
    band.is_interleaved ? multiply_by_vectors<Fma, true>(band, columns, ahead)
                        : multiply_by_vectors<Fma, false>(band, columns, ahead);
  }
};

constexpr FmaTile kFmaTile;

}  // namespace

const Tile& fma_tile() { return kFmaTile; }

void multiply(const TileMatmul& matmul) { multiply_by_vectors<Fma>(matmul); }

void multiply_unpacked(const Runs& a, const Runs& b, float* c, int64_t c_stride) {
  constexpr int64_t kSide = 32;
  constexpr int64_t kSlice = 64;
  alignas(64) std::array<float, kSide * kSlice> left;
  alignas(64) std::array<float, kSide * kSlice> right;
  const Panels a_to{left.data(), a.is_along_depth ? kSlice : kSide, 0, 0, a.is_along_depth};
  const Panels b_to{right.data(), kSide};
  TileMatmul matmul{
      .rows = a.breadth(),
      .columns = b.breadth(),
      .a = a.is_along_depth ? Matrix{left.data(), kSlice} : Matrix{left.data(), 1, kSide},
      .b = right.data(),
      .b_stride = kSide,
      .c = c,
      .c_stride = c_stride};
  for (int64_t front = 0; front < a.depth(); front += kSlice) {
    matmul.depth = std::min(kSlice, a.depth() - front);
    kFmaTile.pack_whole(a.slice(front, matmul.depth), a_to);
    kFmaTile.pack_whole(b.slice(front, matmul.depth), b_to);
    multiply(front == 0 ? matmul : matmul.accumulate());
  }
}

}  // namespace stoker::kernels::inline STOKER_ISA
