#pragma once

// How Winograd convolution cuts images into tiles, and finds the zeros in them.

#include <algorithm>
#include <array>
#include <vector>

#include "stoker/kernels/cpu/formats.h"
#include "stoker/kernels/cpu/tap_table.h"

namespace stoker::kernels::inline STOKER_ISA::winograd {

inline constexpr int64_t kTaps = 9;
inline constexpr int64_t kPanel = 64;   ///< Output channels of a task.
inline constexpr int64_t kSlice = 128;  ///< Input channels that are transformed at once.

template <class Element>
alignas(64) inline constexpr std::array<Element, kSlice> kZeros{};

/// A batch of images, as seen through the tiles of the output.
template <class Images>
struct Tiled {
  Images data;
  int64_t height, width, channels;
  int64_t pad_y, pad_x;
  int64_t tiles_down, tiles_across;

  /// The `Size` x `Size` pixels of a tile, from `channel` on. `outside` stands in for the rest.
  template <int Size, class Element>
  std::array<Element*, size_t{Size} * Size> pixels(int64_t tile, int64_t channel,
                                                   Element* outside) const {
    const int64_t sample = tile / (tiles_down * tiles_across);
    const int64_t top = tile / tiles_across % tiles_down * 4 - pad_y;
    const int64_t left = tile % tiles_across * 4 - pad_x;
    const int64_t corner = ((sample * height + top) * width + left) * channels + channel;
    Element* const first = data.template as<Element>();
    std::array<Element*, size_t{Size} * Size> found;
#pragma GCC unroll 6
    for (int y = 0; y < Size; ++y) {
      const bool row_inside = top + y >= 0 && top + y < height;
#pragma GCC unroll 6
      for (int x = 0; x < Size; ++x) {
        const bool inside = row_inside && left + x >= 0 && left + x < width;
        found[y * Size + x] = inside ? first + (corner + (y * width + x) * channels) : outside;
      }
    }
    return found;
  }

  /// Asks for the tile's last four columns, in a narrow layer, where memory is the slower part.
  /// `halo` is how far the tile's pixels reach past 4 x 4.
  void prefetch_tile(int64_t tile, int64_t halo) const {
    if (channels > kPanel) return;
    const int64_t top = tile / tiles_across % tiles_down * 4 - pad_y;
    const int64_t first_row = std::max<int64_t>(top, 0);
    const int64_t left = tile % tiles_across * 4 - pad_x + halo;
    if (left >= width) return;
    const int64_t sample = tile / (tiles_down * tiles_across);
    const int64_t bytes = channels * bytes_of(data.format);
    prefetch(data.template as<char>() + ((sample * height + first_row) * width + left) * bytes,
             width * bytes, std::min(height, top + 4 + halo) - first_row,
             std::min<int64_t>(4, width - left) * bytes);
  }
};

// Winograd's rounding error is shared across a tile, so a sum of products that are all zero comes
// out as noise. Masks, ReLU's gradient and Adam's step all tell the two apart. This finds such sums
// from where the operands are zero.

inline bool any_lane(Ints mask) {
#ifdef STOKER_AVX512
  return _mm512_movepi32_mask(std::bit_cast<__m512i>(mask)) != 0;
#elif defined(STOKER_AVX2)
  return _mm256_movemask_ps(std::bit_cast<__m256>(mask)) != 0;
#else
  return (mask[0] | mask[1] | mask[2] | mask[3]) != 0;
#endif
}

inline Vec min(Vec a, Vec b) { return a < b ? a : b; }

/// Whether a pixel is zero in every channel. Null stands for one outside the image.
template <class Element>
bool is_blank(const Element* pixel, int64_t channels) {
  for (int64_t c = 0; pixel && c < channels; c += kLanes) {
    if (any_lane(load(pixel + c, std::min(kLanes, channels - c)) != 0.0F)) return false;
  }
  return true;
}

/// Gives the bias alone to each output of a tile whose 3 x 3 inputs are blank. If no weight is
/// zero, those are the only outputs whose products are all zero.
template <class Input>
void clear_blank_windows(const Tiled<Array>& from, const Tiled<MutableArray>& to, int64_t tile,
                         Range channels, const float* bias) {
  const auto inputs = from.pixels<6, const Input>(tile, 0, nullptr);
  const auto is_filled = [&](int pixel) { return !is_blank(inputs[pixel], from.channels); };
  // Every window holds one of the middle four.
  if (std::ranges::all_of(std::array{14, 15, 20, 21}, is_filled)) return;
  uint64_t filled = 0;
  for (int pixel = 0; pixel < 36; ++pixel) filled |= uint64_t{is_filled(pixel)} << pixel;

  constexpr uint64_t kWindow = 0b000111'000111'000111;
  with_float_or_half(to.data.format, [&]<class Output> {
    const auto outputs = to.pixels<4, Output>(tile, channels.first, nullptr);
    for (int pixel = 0; pixel < 16; ++pixel) {
      if (!outputs[pixel] || (filled >> (pixel / 4 * 6 + pixel % 4) & kWindow) != 0) continue;
      convert(bias ? bias + channels.first : kZeros<float>.data(), channels.count, outputs[pixel]);
    }
  });
}

/// Where inputs and output gradients are both other than zero, within the tiles and channels of one
/// task. A tile is read when first needed, and dense values give the answer in the first few.
class Overlaps {
 public:
  Overlaps(const Tiled<Array>& input, const Tiled<Array>& upstream, Range tiles, Range inputs,
           Range outputs)
      : input_(input), upstream_(upstream), tiles_(tiles), inputs_(inputs), outputs_(outputs) {}

  /// Those of `lanes` in which every product of a tap's gradient is zero. The lanes are the task's
  /// outputs from `output` on.
  Ints without_any(int64_t input, int64_t tap, int64_t output, Ints lanes) {
    for (int64_t tile = 0; tile < tiles_.count && any_lane(lanes); ++tile) {
      if (tile == std::ssize(known_)) read(tile);
      const uint32_t seen = known_[tile].inputs[tap / 3][input / kLanes][input % kLanes] >> tap % 3;
      if (seen != 0) lanes &= (known_[tile].outputs[output / kLanes] & seen) == 0U;
    }
    return lanes;
  }

 private:
  /// For each channel, bit 6 y + x tells of a pixel in four rows of a tile.
  using Bits = std::array<Words, kPanel / kLanes>;

  struct TileBits {
    std::array<Bits, 3> inputs;  ///< By the first of the rows.
    Bits outputs;
  };

  template <int Size, class Element>
  static Bits bits_of(const Tiled<Array>& image, int64_t tile, Range channels, int top) {
    const auto pixels = image.pixels<Size>(tile, channels.first, kZeros<Element>.data());
    Bits bits{};
    for_each_vector(0, channels.count, [&](int64_t c, int64_t count) {
      Words found{};
      for (int pixel = 0; pixel < 4 * Size; ++pixel) {
        const Ints is_set = load(pixels[top * Size + pixel] + c, count) != 0.0F;
        found |= std::bit_cast<Words>(is_set) & 1U << (pixel / Size * 6 + pixel % Size);
      }
      bits[c / kLanes] = found;
    });
    return bits;
  }

  void read(int64_t tile) {
    TileBits& bits = known_.emplace_back();
    with_float_or_half(input_.data.format, [&]<class Element> {
      for (int top = 0; top < 3; ++top) {
        bits.inputs[top] = bits_of<6, Element>(input_, tiles_.first + tile, inputs_, top);
      }
      bits.outputs = bits_of<4, Element>(upstream_, tiles_.first + tile, outputs_, 0);
    });
  }

  Tiled<Array> input_, upstream_;
  Range tiles_, inputs_, outputs_;
  std::vector<TileBits> known_;
};

}  // namespace stoker::kernels::inline STOKER_ISA::winograd
