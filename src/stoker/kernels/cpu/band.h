#pragma once

// The matmul's register tile. Unlike that of tile.h, it takes rows from anywhere, needs a packed b,
// and fetches ahead.

#include "stoker/kernels/cpu/fma_tile.h"
#include "stoker/kernels/cpu/lookahead.h"
#include "stoker/kernels/selection.h"

namespace stoker::kernels::inline STOKER_ISA {

/// An interleaved band has this many floats for each step in depth, of which the first are its
/// rows'.
inline constexpr int64_t kInterleave = 8;

template <class Element>
struct RowsOf {
  Element* data = nullptr;
  int64_t stride = 0;
  Selection taken;

  Element* operator[](int64_t row) const { return data + taken[row] * stride; }
};

/// Up to `kTileRows` rows of c = alpha a b + bias, or of c += alpha a b.
struct Band {
  int64_t rows = 0;
  int64_t depth = 0;
  RowsOf<const float> a;
  bool is_interleaved = false;  ///< Whether a is stored as depth x `kInterleave` instead.
  RowsOf<float> c;
  float alpha = 1;
  const float* bias = nullptr;
  bool accumulates = false;
};

/// Does the band's columns from `begin`, where a panel starts, to `end`, and empties `ahead`.
/// `panels` is b, in pieces of depth x `kTileColumns`.
void multiply_band(const Band& band, const float* panels, int64_t begin, int64_t end,
                   Lookahead& ahead);

}  // namespace stoker::kernels::inline STOKER_ISA
