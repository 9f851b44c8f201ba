#pragma once

// How Winograd convolution cuts images into tiles.

#include <algorithm>
#include <array>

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

}  // namespace stoker::kernels::inline STOKER_ISA::winograd
