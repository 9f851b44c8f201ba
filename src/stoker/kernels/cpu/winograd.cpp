// Winograd convolution, F(4 x 4, 3 x 3). An image is cut into tiles of 4 x 4 outputs. After the
// transforms, each of a tile's 36 points is a separate matmul over channels. A task takes a few
// tiles from pixels to pixels while they are in its cache.

#include <algorithm>
#include <atomic>
#include <limits>
#include <optional>

#include "stoker/kernels/convolution.h"
#include "stoker/kernels/cpu/fma_tile.h"
#include "stoker/kernels/cpu/math.h"
#include "stoker/kernels/cpu/shuffle.h"
#include "stoker/kernels/cpu/winograd_tiles.h"
#include "stoker/kernels/cpu/winograd_transforms.h"

namespace stoker::kernels {
namespace {

using namespace winograd;

constexpr int64_t kPoints = 36;

/// A matrix for each of the 36 points, with rows padded to whole vectors.
struct Planes {
  Planes(float* data, int64_t rows, int64_t columns)
      : data(data),
        row_stride(round_up(columns, kLanes)),
        plane_stride(floats_for(rows, columns) / kPoints) {}

  /// Planes lie an odd number of cache lines apart, so that they fall in different cache sets.
  static int64_t floats_for(int64_t rows, int64_t columns) {
    return kPoints * 16 * (divide_up(rows * round_up(columns, kLanes), 16) | 1);
  }

  float* at(int64_t point, int64_t row = 0) const {
    return data + point * plane_stride + row * row_stride;
  }
  float* end() const { return at(kPoints); }

  float* data;
  int64_t row_stride, plane_stride;
};

template <auto& Transform, int Size, class Element>
[[gnu::flatten]] void transform_tiles_of(const Tiled<Array>& image, Range tiles, Range channels,
                                         const Planes planes) {
  for (int64_t row = 0; row < tiles.count; ++row) {
    const auto pixels =
        image.pixels<Size>(tiles.first + row, channels.first, kZeros<Element>.data());
    for_each_vector(0, channels.count, [&](int64_t c, int64_t count) {
      float* const target = planes.at(0, row) + c;
      in_two_dimensions(
          Transform, [&](int64_t pixel) { return load(pixels[pixel] + c, count); },
          [&](int64_t point, Vec value) { store(target + point * planes.plane_stride, value); });
    });
  }
}

/// Transforms tiles of an image into rows of `planes`.
template <auto& Transform, int Size>
void transform_tiles(const Tiled<Array>& image, Range tiles, Range channels, const Planes& planes) {
  with_float_or_half(image.data.format, [&]<class Element> {
    transform_tiles_of<Transform, Size, Element>(image, tiles, channels, planes);
  });
}

/// Times zero, a finite value is zero and any other is NaN.
bool all_finite(Vec sum_of_zeros) { return sum_of_lanes(sum_of_zeros) == 0; }

template <class Element>
[[gnu::flatten]] bool write_tiles(const Planes planes, const Tiled<MutableArray>& image,
                                  Range tiles, Range channels, const float* bias) {
  alignas(64) std::array<Element, kPanel> discarded;
  Vec check{};
  for (int64_t row = 0; row < tiles.count; ++row) {
    const auto pixels = image.pixels<4>(tiles.first + row, channels.first, discarded.data());
    for_each_vector(0, channels.count, [&](int64_t c, int64_t count) {
      const float* const source = planes.at(0, row) + c;
      const Vec shift = bias ? load(bias + channels.first + c, count) : Vec{};
      Vec total{};
      in_two_dimensions(
          to_output, [&](int64_t point) { return load(source + point * planes.plane_stride); },
          [&](int64_t pixel, Vec value) {
            total += value;
            store(pixels[pixel] + c, value + shift, count);
          });
      check += total * 0.0F;
    });
  }
  return all_finite(check);
}

/// A layer's filters. For the input's gradient, the two kinds of channel swap and the taps reverse.
struct Filters {
  Array weight;
  int64_t inputs, outputs;
  bool backward;

  /// Whole numbers are there to count with, and a direct convolution counts exactly.
  bool are_whole() const {
    std::array<float, kLanes> tap;
    for (int64_t i = 0; i < inputs * outputs * kTaps; ++i) {
      pack(Operand{weight.from(i)}, 1, 1, tap.data(), kLanes);
      if (tap[0] != std::trunc(tap[0])) return false;
    }
    return true;
  }

  /// Writes a row of `planes` for each of the inputs, from row `top` on. False if a weight is zero,
  /// as in a masked or pruned layer, where any output's products may all be zero.
  bool transform(Range some_inputs, Range panel, const Planes planes, int64_t top = 0) const {
    const int64_t input_stride = kTaps * (backward ? outputs : 1);
    const int64_t output_stride = kTaps * (backward ? 1 : inputs);
    alignas(64) std::array<float, kTaps * kPanel> taps;
    Vec least = splat(1);
    for (int64_t row = 0; row < some_inputs.count; ++row) {
      const Array first =
          weight.from((some_inputs.first + row) * input_stride + panel.first * output_stride);
      pack(Operand{first, 1, output_stride}, kTaps, panel.count, taps.data(), kPanel);
      for (int64_t c = 0; c < panel.count; c += kLanes) {
        Vec smallest = splat(1);
        in_two_dimensions(
            from_weight,
            [&](int64_t tap) {
              const Vec value = load(&taps[(backward ? kTaps - 1 - tap : tap) * kPanel + c]);
              smallest = min(abs(value), smallest);
              return value;
            },
            [&](int64_t point, Vec value) { store(planes.at(point, top + row) + c, value); });
        least = min(pad(smallest, std::min(kLanes, panel.count - c), 1), least);
      }
    }
    return !any_lane(least == 0.0F);
  }
};

/// All the filters, transformed once for every task to share.
class SharedFilters {
 public:
  explicit SharedFilters(const Filters& filters)
      : filters_(filters),
        slices_(divide_up(filters.inputs, kSlice)),
        block_floats_(Planes::floats_for(std::min(filters.inputs, kSlice),
                                         std::min(filters.outputs, kPanel))),
        memory_(allocate_floats(divide_up(filters.outputs, kPanel) * slices_ * block_floats_)) {
    constexpr int64_t kInputsPerTask = 16;
    const int64_t groups = divide_up(filters.inputs, kInputsPerTask);
    for_each_task(divide_up(filters.outputs, kPanel) * groups, [&](int64_t task) {
      const Range inputs = Range::chunk(task % groups, kInputsPerTask, filters.inputs);
      if (!filters.transform(inputs, Range::chunk(task / groups, kPanel, filters.outputs),
                             of(task / groups, inputs.first / kSlice), inputs.first % kSlice)) {
        has_zero_ = true;
      }
    });
  }

  bool has_zero() const { return has_zero_; }

  Planes of(int64_t panel, int64_t slice) const {
    return {memory_.get() + (panel * slices_ + slice) * block_floats_,
            Range::chunk(slice, kSlice, filters_.inputs).count,
            Range::chunk(panel, kPanel, filters_.outputs).count};
  }

 private:
  Filters filters_;
  int64_t slices_, block_floats_;
  std::shared_ptr<float> memory_;
  std::atomic<bool> has_zero_ = false;
};

bool convolve(const Tiled<Array>& from, const Filters& filters, const float* bias,
              const Tiled<MutableArray>& to, int64_t tiles) {
  if (filters.are_whole()) return false;
  // Transformed filters are four times the size of the weights. A wide layer with few tiles would
  // spend its time fetching them, so each task makes its own, a few at a time and in cache.
  const bool shares = tiles > 192 || filters.inputs * filters.outputs < 192 * 192;
  std::optional<SharedFilters> shared;
  if (shares && shared.emplace(filters).has_zero()) return false;
  const int64_t slice_size = shares ? kSlice : 32;
  // No sum runs over tiles, so many threads may take them a few at a time.
  const int64_t panels = divide_up(to.channels, kPanel);
  const int64_t wanted =
      round_up(panels * divide_up(tiles, (shares ? 4 : 11) * kTileRows), thread_count());
  const int64_t chunks = std::max(std::min(wanted / panels, tiles / kTileRows),
                                  divide_up(tiles, (shares ? 4 : 11) * kTileRows));
  const int64_t chunk = divide_up(tiles, chunks);

  std::atomic<bool> usable = true;
  for_each_task(panels * chunks, [&](int64_t task) {
    const Range outputs = Range::chunk(task / chunks, kPanel, to.channels);
    const Range own = Range::share(task % chunks, chunks, tiles);
    const Planes sums(workspace(), own.count, outputs.count);
    for (int64_t slice = 0; slice * slice_size < from.channels; ++slice) {
      const Range inputs = Range::chunk(slice, slice_size, from.channels);
      const Planes points(sums.end(), own.count, inputs.count);
      const Planes weights = shared ? shared->of(task / chunks, slice)
                                    : Planes(points.end(), inputs.count, outputs.count);
      if (!shared && !filters.transform(inputs, outputs, weights)) usable = false;
      if (!usable) return;
      transform_tiles<from_input, 6>(from, own, inputs, points);
      for (int64_t point = 0; point < kPoints; ++point) {
        if (point < own.count) to.prefetch_tile(own.first + point, 0);
        if (own.end() + point < tiles && point < chunk) from.prefetch_tile(own.end() + point, 2);
        TileMatmul matmul{own.count,         sums.row_stride,
                          inputs.count,      {points.at(point), points.row_stride},
                          weights.at(point), weights.row_stride,
                          sums.at(point),    sums.row_stride};
        multiply(slice == 0 ? matmul : matmul.accumulate());
      }
    }
    with_float_or_half(to.data.format, [&]<class Element> {
      if (!write_tiles<Element>(sums, to, own, outputs, bias)) usable = false;
    });
    with_float_or_half(from.data.format, [&]<class Element> {
      for (int64_t tile = own.first; tile < own.end(); ++tile) {
        clear_blank_windows<Element>(from, to, tile, outputs, bias);
      }
    });
  });
  return usable;
}

/// Zeroes those of a vector's nine taps, below `noise` in size, whose products are all zero.
[[gnu::noinline]] void clear_noise(float* taps, float noise, Overlaps& overlaps, int64_t input,
                                   int64_t output) {
  for (int64_t tap = 0; tap < kTaps; ++tap) {
    const Vec value = load(taps + tap * kPanel);
    const Ints suspects = (abs(value) < noise) & (value != 0.0F);
    store(taps + tap * kPanel, overlaps.without_any(input, tap, output, suspects) ? Vec{} : value);
  }
}

/// Turns summed points, inputs by outputs, into taps. `gradient` is the first output's first input.
bool write_filters(const Planes sums, int64_t inputs, int64_t outputs, Overlaps& overlaps,
                   float* gradient, int64_t output_stride, float* scratch) {
  // Of the largest point. It is hundreds of times the rounding error, and few true sums are below
  // it.
  constexpr float kMaxNoise = 0x1p-14F;
  Vec check{};
  for (int64_t input = 0; input < inputs; ++input) {
    for (int64_t c = 0; c < outputs; c += kLanes) {
      float* const taps = scratch + input * kTaps * kPanel + c;
      std::array<Vec, 3> largest{};
      Vec smallest = splat(std::numeric_limits<float>::max());
      in_two_dimensions(
          to_weight,
          [&](int64_t point) {
            const Vec value = load(sums.at(point, input) + c);
            largest[point / 12] = max(abs(value), largest[point / 12]);
            return value;
          },
          [&](int64_t tap, Vec value) {
            check += value * 0.0F;
            smallest = min(abs(value), smallest);
            store(taps + tap * kPanel, value);
          });
      const float noise = kMaxNoise * max_of_lanes(max(largest[0], max(largest[1], largest[2])));
      if (any_lane(smallest < noise)) clear_noise(taps, noise, overlaps, input, c);
    }
  }
  transpose<false>(scratch, kPanel, inputs * kTaps, outputs, gradient, output_stride);
  return all_finite(check);
}

bool differentiate_filters(const Tiled<Array>& input, const Tiled<Array>& upstream, int64_t tiles,
                           float* result) {
  // Small layers are also split by tiles, into parts that are added afterwards.
  constexpr int64_t kEnoughTasks = 64;
  constexpr int64_t kMaxTiles = 32;
  const int64_t across = divide_up(input.channels, kPanel);
  const int64_t blocks = across * divide_up(upstream.channels, kPanel);
  const int64_t parts =
      std::clamp<int64_t>(kEnoughTasks / blocks, 1, divide_up(tiles, 4 * kMaxTiles));
  const int64_t size = upstream.channels * input.channels * kTaps;
  const auto part_results = allocate_floats(parts > 1 ? parts * size : 0);

  std::atomic<bool> finite = true;
  for_each_task(parts * blocks, [&](int64_t task) {
    const Range own = Range::share(task / blocks, parts, tiles);
    const Range outputs = Range::chunk(task % blocks / across, kPanel, upstream.channels);
    const Range inputs = Range::chunk(task % across, kPanel, input.channels);
    const int64_t chunk = divide_up(own.count, divide_up(own.count, kMaxTiles));
    const Planes sums(workspace(), inputs.count, outputs.count);
    const Planes left(sums.end(), chunk, inputs.count);
    const Planes right(left.end(), chunk, outputs.count);
    for (int64_t done = 0; done < own.count; done += chunk) {
      const Range now{own.first + done, std::min(chunk, own.count - done)};
      transform_tiles<from_input, 6>(input, now, inputs, left);
      transform_tiles<from_output, 4>(upstream, now, outputs, right);
      for (int64_t point = 0; point < kPoints; ++point) {
        if (now.end() + point < own.end() && point < chunk) {
          input.prefetch_tile(now.end() + point, 2);
          upstream.prefetch_tile(now.end() + point, 0);
        }
        TileMatmul matmul{
            inputs.count,    sums.row_stride,  now.count,      {left.at(point), 1, left.row_stride},
            right.at(point), right.row_stride, sums.at(point), sums.row_stride};
        multiply(done == 0 ? matmul : matmul.accumulate());
      }
    }
    float* const target = parts > 1 ? part_results.get() + task / blocks * size : result;
    Overlaps overlaps(input, upstream, own, inputs, outputs);
    if (!write_filters(sums, inputs.count, outputs.count, overlaps,
                       target + (outputs.first * input.channels + inputs.first) * kTaps,
                       input.channels * kTaps, sums.end())) {
      finite = false;
    }
  });
  if (parts > 1) add_parts(part_results.get(), parts, size, size, result);
  return finite;
}

}  // namespace

template <>
void Winograd::run<kIsa>() const {
  const auto& [samples, inputs, outputs, y, x] = shape;
  if (input_gradient) {
    const int64_t down = divide_up(y.input, 4);
    const int64_t across = divide_up(x.input, 4);
    *usable = convolve(
        {output_gradient, y.output, x.output, outputs, 2 - y.padding, 2 - x.padding, down, across},
        {weight, outputs, inputs, /*backward=*/true}, nullptr,
        {input_gradient, y.input, x.input, inputs, 0, 0, down, across}, samples * down * across);
  }
  const int64_t down = divide_up(y.output, 4);
  const int64_t across = divide_up(x.output, 4);
  const int64_t tiles = samples * down * across;
  const Tiled<Array> source{input, y.input, x.input, inputs, y.padding, x.padding, down, across};
  if (output) {
    *usable = convolve(source, {weight, inputs, outputs, /*backward=*/false}, bias,
                       {output, y.output, x.output, outputs, 0, 0, down, across}, tiles);
  }
  if (weight_gradient && *usable) {
    *usable = differentiate_filters(
        source, {output_gradient, y.output, x.output, outputs, 0, 0, down, across}, tiles,
        weight_gradient);
  }
}

}  // namespace stoker::kernels
