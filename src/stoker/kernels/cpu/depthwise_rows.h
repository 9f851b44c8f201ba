#pragma once

// One row of a depthwise convolution's results. Usual filters have their width and stride as
// constants, so that a pixel is loaded once for all the taps that meet it. Others read a TapTable.

#include <array>

#include "stoker/kernels/cpu/tap_table.h"

namespace stoker::kernels::inline STOKER_ISA::depthwise {

/// Pixels that the next row of results will need. They may be absent.
struct Upcoming {
  Array first;
  int64_t pixels = 0;
};

/// Some channels of one row of results, and the image that they are made from.
struct Row {
  const float* source_row(int64_t y) const {
    return images + ((top + y) & row_mask) * image_width * stride;
  }

  Axis x;
  Range channels;
  int64_t stride;  ///< Between pixels.
  const float* images;
  int64_t top;       ///< The image's first row among those of all.
  int64_t row_mask;  ///< All ones, unless `images` is a ring of a few rows.
  int64_t image_width;
  std::span<const TapTable::Entry> rows;
  int64_t tap_stride;  ///< Taps are kernel height x kernel width x whole vectors of channels.
  std::array<Upcoming, 2> upcoming;
};

/// For any filter. `across` maps the results to the image's columns.
struct AnyFilter {
  /// `Pixels` neighbours whose entries are the same but for a shift of `step` each. They share the
  /// loads of the taps.
  template <int Pixels>
  static void filter_pixels(const Row row, const float* taps, const float* bias,
                            std::span<const TapTable::Entry> columns, int64_t step, float* result) {
    for_each_run(row.channels, [&]<int Vectors>(int64_t first, VectorCount<Vectors>,
                                                int64_t count) {
      std::array<Vec, size_t{Pixels} * Vectors> sums;
#pragma GCC unroll 16
      for (int i = 0; i < Pixels * Vectors; ++i) {
        sums[i] = bias ? load(bias + first + i % Vectors * kLanes, count) : Vec{};
      }
      for (const auto [y_from, y_tap] : row.rows) {
        for (const auto [x_from, x_tap] : columns) {
          const float* const pixel = row.source_row(y_from) + x_from * row.stride + first;
          const float* const tap = taps + (y_tap * row.x.kernel + x_tap) * row.tap_stride + first;
#pragma GCC unroll 16
          for (int i = 0; i < Pixels * Vectors; ++i) {
            const int64_t lane = i % Vectors * kLanes;
            sums[i] +=
                load(pixel + i / Vectors * step * row.stride + lane, count) * load(tap + lane);
          }
        }
      }
#pragma GCC unroll 16
      for (int i = 0; i < Pixels * Vectors; ++i) {
        store(result + i / Vectors * row.stride + first + i % Vectors * kLanes, sums[i], count);
      }
    });
  }

  template <bool Backward>
  static void filter(const Row& row, const TapTable& across, const float* taps, const float* bias,
                     float* result) {
    constexpr int kTogether = kIsa == Isa::avx512 ? 4 : 2;
    const int64_t width = Backward ? row.x.input : row.x.output;
    for (int64_t x = 0; x < width;) {
      float* const pixel = result + x * row.stride;
      if (x + kTogether <= width && across.are_alike(x, kTogether)) {
        const int64_t step = across[x + 1][0].position - across[x][0].position;
        filter_pixels<kTogether>(row, taps, bias, across[x], step, pixel);
        x += kTogether;
      } else {
        filter_pixels<1>(row, taps, bias, across[x++], 0, pixel);
      }
    }
  }

  /// Adds a row of outputs' share to the gradients of the taps.
  static void correlate(const Row& row, const float* upstream, float* taps) {
    const Axis x = row.x;
    const int64_t stride = row.stride;
    for (const auto [y_from, y_tap] : row.rows) {
      const float* const inputs = row.source_row(y_from);
      for (int64_t tap = 0; tap < x.kernel; ++tap) {
        const int64_t offset = tap * x.dilation - x.padding;
        const Range outputs = outputs_reading(x, tap);
        float* const totals = taps + (y_tap * x.kernel + tap) * row.tap_stride;
        for_each_run(
            row.channels, [&]<int Vectors>(int64_t first, VectorCount<Vectors>, int64_t count) {
              std::array<Vec, Vectors> sums{};
              for (int64_t output = outputs.first; output < outputs.end(); ++output) {
                const float* const input = inputs + (output * x.stride + offset) * stride + first;
#pragma GCC unroll 4
                for (int v = 0; v < Vectors; ++v) {
                  sums[v] += load(input + v * kLanes, count) *
                             load(upstream + output * stride + first + v * kLanes, count);
                }
              }
#pragma GCC unroll 4
              for (int v = 0; v < Vectors; ++v) {
                store(totals + first + v * kLanes, load(totals + first + v * kLanes) + sums[v]);
              }
            });
      }
    }
  }
};

/// For a filter that is `Width` wide and moves by `Stride`, without dilation. It takes a block of
/// pixels at a time, and passes over those outside the image.
template <int Width, int Stride>
struct FixedFilter {
  static constexpr int kBlock = kIsa == Isa::avx512 ? 10 : 6;
  static constexpr int kHalo = (Width - 1) / Stride;  ///< Earlier outputs that an input reaches.
  static constexpr int kInputs = (kBlock - 1) * Stride + Width;
  static constexpr int kOutputs = kHalo + kBlock / Stride;

  /// Which of a block's outputs a tap joins to one of its inputs, or -1.
  static constexpr int output_of(int input, int tap) {
    const int offset = input - tap;
    return offset >= 0 && offset % Stride == 0 && offset / Stride < kBlock ? offset / Stride : -1;
  }

  /// The same the other way, for a block of inputs.
  static constexpr int input_of(int output, int tap) {
    const int input = (output - kHalo) * Stride + tap;
    return input >= 0 && input < kBlock ? input : -1;
  }

  /// Bit i tells whether column `first + i` is in an image of that width.
  static uint32_t columns_inside(int64_t first, int64_t width) {
    const auto below = [](int64_t count) { return (1U << std::clamp<int64_t>(count, 0, 31)) - 1; };
    return below(width - first) & ~below(-first);
  }

  /// Calls `work(i, value)` for those of `Count` pixels that are inside.
  template <int Count>
  [[gnu::always_inline]] static void for_each_pixel(const float* pixel, int64_t stride,
                                                    uint32_t inside, int64_t count,
                                                    const auto& work) {
#pragma GCC unroll 32
    for (int i = 0; i < Count; ++i, pixel += stride) {
      // Else a compiler works out every address and every test beforehand, and spills them.
      asm("" : "+r"(pixel), "+r"(inside));
      if (inside >> i & 1U) [[likely]]
        work(i, load(pixel, count));
    }
  }

  /// A block's share of what is upcoming, in a row that is `width` wide.
  class UpcomingPrefetcher {
   public:
    UpcomingPrefetcher(const Row& row, int64_t width) : stride_(row.stride) {
      for (size_t i = 0; i < shares_.size(); ++i) {
        const auto [first, pixels] = row.upcoming[i];
        shares_[i] = {first.template as<char>(), bytes_of(first.format),
                      first ? divide_up(pixels, divide_up(width, kBlock)) : 0};
      }
    }

    [[gnu::always_inline]] void fetch(int64_t c) const {
      for (const auto [first, bytes, pixels] : shares_) {
        for (int64_t i = 0; i < pixels; ++i)
          __builtin_prefetch(first + (i * stride_ + c) * bytes, 0, 2);
      }
    }

    void next_block() {
      for (Share& share : shares_) share.first += share.pixels * stride_ * share.bytes;
    }

   private:
    struct Share {
      const char* first;
      int64_t bytes;  ///< Of an element.
      int64_t pixels;
    };

    std::array<Share, 2> shares_;
    int64_t stride_;
  };

  template <bool Backward>
  static void filter(const Row row, const TapTable& /*across*/, const float* taps,
                     const float* bias, float* result) {
    const int64_t width = Backward ? row.x.input : row.x.output;
    UpcomingPrefetcher prefetcher(row, width);
    // A block of inputs starts where a filter does.
    for (int64_t x = Backward ? -(row.x.padding % Stride) : 0; x < width; x += kBlock) {
      const int64_t origin =
          Backward ? (x + row.x.padding) / Stride - kHalo : x * Stride - row.x.padding;
      const uint32_t sources = columns_inside(origin, row.image_width);
      const uint32_t targets = columns_inside(x, width);
      const auto block = [&](int64_t c, int64_t count) __attribute__((always_inline)) {
        const int64_t offset = origin * row.stride + c;
        std::array<Vec, kBlock> sums;
#pragma GCC unroll 16
        for (Vec& sum : sums) sum = bias ? load(bias + c, count) : Vec{};
        for (const auto [y_from, y_tap] : row.rows) {
          std::array<Vec, Width> weights;
#pragma GCC unroll 8
          for (int tap = 0; tap < Width; ++tap) {
            weights[tap] = load(taps + (y_tap * Width + tap) * row.tap_stride + c);
          }
          const auto add = [&](int i, Vec value) __attribute__((always_inline)) {
#pragma GCC unroll 8
            for (int tap = 0; tap < Width; ++tap) {
              const int target = Backward ? input_of(i, tap) : output_of(i, tap);
              if (target >= 0) sums[target] += value * weights[tap];
            }
          };
          for_each_pixel<Backward ? kOutputs : kInputs>(row.source_row(y_from) + offset, row.stride,
                                                        sources, count, add);
        }
        float* pixel = result + x * row.stride + c;
#pragma GCC unroll 16
        for (int i = 0; i < kBlock; ++i, pixel += row.stride) {
          if (targets >> i & 1U) store(pixel, sums[i], count);
        }
        prefetcher.fetch(c);
      };
      for_each_vector(row.channels.first, row.channels.end(), block);
      prefetcher.next_block();
    }
  }

  static void correlate(const Row row, const float* upstream, float* taps) {
    UpcomingPrefetcher prefetcher(row, row.x.output);
    for (int64_t x = 0; x < row.x.output; x += kBlock) {
      // A block that is cut short takes its missing outputs for zeros.
      const int64_t outputs = std::min<int64_t>(kBlock, row.x.output - x);
      const int64_t origin = x * Stride - row.x.padding;
      const uint32_t sources = columns_inside(origin, row.image_width) &
                               columns_inside(0, (outputs - 1) * Stride + Width);
      const auto block = [&](int64_t c, int64_t count) __attribute__((always_inline)) {
        const int64_t offset = origin * row.stride + c;
        std::array<Vec, kBlock> gradients;
#pragma GCC unroll 16
        for (int i = 0; i < kBlock; ++i) {
          gradients[i] = i < outputs ? load(upstream + (x + i) * row.stride + c, count) : Vec{};
        }
        for (const auto [y_from, y_tap] : row.rows) {
          std::array<Vec, Width> sums{};
          const auto add = [&](int i, Vec value) __attribute__((always_inline)) {
#pragma GCC unroll 8
            for (int tap = 0; tap < Width; ++tap) {
              if (output_of(i, tap) >= 0) sums[tap] += value * gradients[output_of(i, tap)];
            }
          };
          for_each_pixel<kInputs>(row.source_row(y_from) + offset, row.stride, sources, count, add);
#pragma GCC unroll 8
          for (int tap = 0; tap < Width; ++tap) {
            float* const total = taps + (y_tap * Width + tap) * row.tap_stride + c;
            store(total, load(total) + sums[tap]);
          }
        }
        prefetcher.fetch(c);
      };
      for_each_vector(row.channels.first, row.channels.end(), block);
      prefetcher.next_block();
    }
  }
};

}  // namespace stoker::kernels::inline STOKER_ISA::depthwise
