#pragma once

// A tile is a matmul microkernel: the instructions that multiply, and the way that their operands
// are packed. Matmuls, and so convolutions, and attention are written once, against this class.
//
// Packed operands are 32-bit words, which are moved about as floats. A word holds one value, or two
// bf16 values that are neighbours in depth.

#include <c10/util/FunctionRef.h>

#include "stoker/kernels/cpu/prefetch.h"
#include "stoker/kernels/cpu/simd.h"
#include "stoker/kernels/matrix.h"

namespace stoker::kernels::inline STOKER_ISA {

/// c = alpha a b + addend, on operands that are in cache. Here and in a Band, the operands are
/// packed, and the depth counts their words.
struct TileMatmul {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;
  Matrix a;                  ///< Any strides, but AMX needs contiguous rows.
  const float* b = nullptr;  ///< Rows are contiguous and readable up to a whole vector.
  int64_t b_stride = 0;
  float* c = nullptr;
  int64_t c_stride = 0;
  float alpha = 1;
  const float* addend = nullptr;  ///< Null for none. May be `c`, or a bias with a stride of 0.
  int64_t addend_stride = 0;

  /// Makes it c += alpha a b.
  TileMatmul& accumulate() {
    addend = c;
    addend_stride = c_stride;
    return *this;
  }

  TileMatmul rows_from(int64_t row, int64_t count) const {
    TileMatmul part = *this;
    part.rows = count;
    part.a.data = a.at(row, 0);
    part.c += row * c_stride;
    if (addend) part.addend += row * addend_stride;
    return part;
  }
};

template <class Element>
struct RowsOf {
  Element* data = nullptr;
  int64_t stride = 0;
  Selection taken;

  Element* operator[](int64_t row) const { return data + taken[row] * stride; }
};

/// One tile's height of c = alpha a b + addend in a large matmul, where the rows may lie anywhere.
struct Band {
  int64_t rows = 0;
  int64_t depth = 0;
  RowsOf<const float> a;        ///< A list needs a tile that takes floats.
  bool is_interleaved = false;  ///< Whether a is stored as depth x `kInterleave` instead.
  const float* b = nullptr;     ///< In panels of one tile's width.
  RowsOf<float> c;
  float alpha = 1;
  RowsOf<const float> addend;  ///< As a TileMatmul's.

  /// If it is not null, the result goes here in 16 bits, and `c` is only scratch.
  RowsOf<uint16_t> rounded;
  Format rounded_format = Format::bf16;

  /// Writes the tile of a b that starts at column `left`, by fp32 multiply-adds on the operands as
  /// they were before packing. A tile that splits them hands over to this what it cannot do.
  c10::function_ref<void(int64_t left, float* tile)> in_fp32;
};

struct Interval {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  bool operator==(const Interval&) const = default;
};

/// An operand as it is stored: `count` contiguous runs of `length` values.
struct Runs {
  Operand matrix;  ///< Its rows are the runs.
  Selection taken;
  int64_t count = 0;
  int64_t length = 0;
  bool is_along_depth = false;  ///< Else each run is at one depth.

  int64_t offset(int64_t run) const { return taken[run] * matrix.row_stride; }
  int64_t depth() const { return is_along_depth ? length : count; }
  int64_t breadth() const { return is_along_depth ? count : length; }

  Runs slice(int64_t front, int64_t depth) const {
    if (is_along_depth) return {matrix.from(0, front), taken, count, depth, true};
    return {matrix, taken.from(front), depth, length};
  }
};

/// Where an operand is packed to: a matrix of words, cut into panels of `width` columns. Rows are
/// filled up to whole vectors, and the depth with zeros up to the tile's unit.
struct Panels {
  float* words = nullptr;
  int64_t width = 0;
  int64_t panel_stride = 0;
  int64_t part_stride = 0;
  bool is_along_depth = false;  ///< Else each row is at one depth.

  float* at(int64_t row, int64_t column) const {
    return words + column / width * panel_stride + row * width + column % width;
  }
};

struct TileTraits {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t column_unit = kLanes;  ///< A narrower tile costs as much as one of the next multiple.
  int64_t values_per_word = 1;
  int64_t depth_unit = 1;  ///< How many values one instruction takes in depth.
  int64_t parts = 1;       ///< A value is the sum of so many, which follow each other in depth.
  int64_t max_depth = 0;   ///< For a band's a to stay in the L1 cache.
  int64_t speed = 1;       ///< Roughly, in times that of fp32 multiply-adds.
  // Under these, padding and packing cost more than the tile gains over multiply-adds.
  int64_t min_side = 0;
  int64_t min_depth = 0;

  /// The packed depth of one part.
  constexpr int64_t words(int64_t depth) const {
    return round_up(depth, depth_unit) / values_per_word;
  }

  /// For a, with its rows `stride` apart.
  Panels left(float* to, int64_t depth, int64_t stride) const {
    return {to, stride, 0, words(depth), true};
  }

  /// For b.
  Panels right(float* to, int64_t depth, int64_t width) const {
    return {to, width, parts * words(depth) * width, words(depth) * width, false};
  }

  // The size of `from` in words.
  int64_t height_of(const Runs& from) const {
    return from.is_along_depth ? from.count : words(from.count);
  }
  int64_t width_of(const Runs& from) const {
    return from.is_along_depth ? words(from.length) : from.length;
  }
};

class Tile : public TileTraits {
 public:
  /// A thread may multiply only while it holds one of these.
  class Use {
   public:
    explicit Use(const Tile& tile) : tile_(tile) { tile_.acquire(); }
    ~Use() { tile_.release(); }
    Use(const Use&) = delete;
    Use& operator=(const Use&) = delete;

   private:
    const Tile& tile_;
  };

  /// Whether fp32 operands can be multiplied where they lie.
  bool takes_floats() const { return values_per_word == 1; }

  /// Packs a rectangle of the words of `from`, and transposes it if `to` lies the other way. Only
  /// then may it be less than whole rows, and must begin at whole vectors.
  virtual void pack(const Runs& from, Interval rows, Interval columns, const Panels& to) const = 0;

  void pack_whole(const Runs& from, const Panels& to) const {
    pack(from, {0, height_of(from)}, {0, width_of(from)}, to);
  }

  virtual void multiply(const TileMatmul& matmul) const = 0;

  /// Does these columns, which begin where a panel does, and empties `ahead` meanwhile.
  virtual void multiply(const Band& band, Interval columns, PrefetchQueue& ahead) const = 0;

 protected:
  constexpr explicit Tile(const TileTraits& traits) : TileTraits(traits) {}
  ~Tile() = default;

 private:
  virtual void acquire() const {}
  virtual void release() const {}
};

/// Takes any format, and is right for any values.
const Tile& fma_tile();

/// The fastest tile that `isa` has for operands that are, or may be rounded to, bf16.
const Tile& bf16_tile(Isa isa);

/// The fastest that is as right as fp32. It is for bands only.
const Tile& fp32_tile(Isa isa);

}  // namespace stoker::kernels::inline STOKER_ISA
