// Every tile, and the features that it needs.

#include "stoker/kernels/cpu/tile.h"

#include "stoker/kernels/cpu/amx_tile.h"
#include "stoker/kernels/cpu/bf16_instructions.h"
#include "stoker/kernels/cpu/pair_packing.h"
#include "stoker/kernels/cpu/vector_tile.h"

namespace stoker::kernels::inline STOKER_ISA {
namespace {

/// A bf16 dot product takes the place of each multiply-add.
template <class Instructions>
class DotTile final : public Tile {
 public:
  constexpr DotTile()
      : Tile({.rows = kTileRows,
              .columns = kTileColumns,
              .values_per_word = 2,
              .depth_unit = 2,
              .max_depth = 2 * kMaxVectorDepth,
              .speed = 2,
              .min_side = 2,
              .min_depth = 16}) {}

  void pack(const Runs& from, Interval rows, Interval columns, const Panels& to) const override {
    pack_pairs<RoundedPairs<Instructions>>(from, rows, columns, to);
  }
  void multiply(const TileMatmul& matmul) const override {
    multiply_by_vectors<Instructions>(matmul);
  }
  void multiply(const Band& band, Interval columns, PrefetchQueue& ahead) const override {
    multiply_by_vectors<Instructions, false>(band, columns, ahead);
  }
};

template <class Kind>
constexpr Kind kTile;

}  // namespace

const Tile& bf16_tile(Isa isa) {
  if (includes(isa, Isa::software_amx))
    return kTile<AmxTile<SoftwareAmx, RoundedPairs<SoftwareBf16>>>;
  if (includes(isa, Isa::software_bf16)) return kTile<DotTile<SoftwareBf16>>;
#ifdef STOKER_AVX512
  if (includes(isa, Isa::amx)) return kTile<AmxTile<Amx, RoundedPairs<Avx512Bf16>>>;
  if (includes(isa, Isa::avx512_bf16)) return kTile<DotTile<Avx512Bf16>>;
#endif
  return fma_tile();
}

const Tile& fp32_tile(Isa isa) {
  if (includes(isa, Isa::software_amx)) return kTile<AmxTile<SoftwareAmx, SplitPairs>>;
#ifdef STOKER_AVX512
  if (includes(isa, Isa::amx)) return kTile<AmxTile<Amx, SplitPairs>>;
#endif
  return fma_tile();
}

}  // namespace stoker::kernels::inline STOKER_ISA
