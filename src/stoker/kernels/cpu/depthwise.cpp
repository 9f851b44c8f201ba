#include <algorithm>
#include <array>

#include "stoker/kernels/convolution.h"
#include "stoker/kernels/cpu/links.h"
#include "stoker/kernels/cpu/partial_sums.h"
#include "stoker/kernels/cpu/shuffle.h"

namespace stoker::kernels {
namespace {

struct Images {
  int64_t height, width;
};

/// What one row of results is made from.
struct Row {
  const float* image;
  int64_t image_width;
  std::span<const Links::Link> rows;
  const float* taps;  ///< Kernel height x kernel width x padded channels.
  int64_t kernel_width;
  int64_t channels;
  const float* bias;
};

/// `Pixels` neighbours whose links are the same but for a shift of `step` each. They share the
/// loads of the taps.
template <int Pixels>
void filter_pixels(const Row row, std::span<const Links::Link> columns, int64_t step,
                   float* result) {
  const int64_t channels = row.channels;
  const int64_t padded = round_up(channels, kLanes);
  for_each_run(channels, [&]<int Vectors>(int64_t first, Run<Vectors>, int64_t count) {
    std::array<Vec, size_t{Pixels} * Vectors> sums;
#pragma GCC unroll 16
    for (int i = 0; i < Pixels * Vectors; ++i) {
      sums[i] = row.bias ? load(row.bias + first + i % Vectors * kLanes, count) : Vec{};
    }
    for (const auto [y_from, y_tap] : row.rows) {
      for (const auto [x_from, x_tap] : columns) {
        const float* const pixel =
            row.image + (y_from * row.image_width + x_from) * channels + first;
        const float* const tap = row.taps + (y_tap * row.kernel_width + x_tap) * padded + first;
#pragma GCC unroll 16
        for (int i = 0; i < Pixels * Vectors; ++i) {
          const int64_t lane = i % Vectors * kLanes;
          sums[i] += load(pixel + i / Vectors * step * channels + lane, count) * load(tap + lane);
        }
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < Pixels * Vectors; ++i) {
      store(result + i / Vectors * channels + first + i % Vectors * kLanes, sums[i], count);
    }
  });
}

/// Each pixel of the result is the weighted sum of the pixels of `from` that it is linked to.
void filter(const Depthwise& job, const float* from, Images source, const Links& down,
            const Links& across, Images target) {
  constexpr int kTogether = kIsa == Isa::avx512 ? 4 : 2;
  const int64_t channels = job.shape.input_channels;
  const int64_t padded = round_up(channels, kLanes);
  const auto taps = allocate_floats(job.shape.taps() * padded);
  transpose<true>(job.weight, job.shape.taps(), channels, job.shape.taps(), taps.get(), padded);

  for_each_row(job.shape.samples * target.height, target.width * channels, [&](int64_t y) {
    const Row row{from + y / target.height * source.height * source.width * channels,
                  source.width,
                  down[y % target.height],
                  taps.get(),
                  job.shape.x.kernel,
                  channels,
                  job.bias};
    for (int64_t x = 0; x < target.width;) {
      float* const result = job.result + (y * target.width + x) * channels;
      if (x + kTogether <= target.width && across.are_alike(x, kTogether)) {
        filter_pixels<kTogether>(row, across[x], across[x + 1][0].position - across[x][0].position,
                                 result);
        x += kTogether;
      } else {
        filter_pixels<1>(row, across[x++], 0, result);
      }
    }
  });
}

/// Adds one row of outputs' share of the gradient to one row of taps.
void add_row(const Axis& x, int64_t channels, const float* inputs, const float* upstream,
             float* taps) {
  for (int64_t tap = 0; tap < x.kernel; ++tap) {
    const int64_t offset = tap * x.dilation - x.padding;
    const int64_t begin = offset >= 0 ? 0 : divide_up(-offset, x.stride);
    const int64_t end =
        offset >= x.input ? 0 : std::min(x.output, divide_up(x.input - offset, x.stride));
    float* const totals = taps + tap * round_up(channels, kLanes);
    for_each_run(channels, [&]<int Vectors>(int64_t first, Run<Vectors>, int64_t count) {
      std::array<Vec, Vectors> sums{};
      for (int64_t output = begin; output < end; ++output) {
        const float* const input = inputs + (output * x.stride + offset) * channels + first;
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; ++v) {
          sums[v] += load(input + v * kLanes, count) *
                     load(upstream + output * channels + first + v * kLanes, count);
        }
      }
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) {
        store(totals + first + v * kLanes, load(totals + first + v * kLanes) + sums[v]);
      }
    });
  }
}

void weight_gradient(const Depthwise& job) {
  constexpr int64_t kMostParts = 64;
  const ConvolutionShape& shape = job.shape;
  const int64_t channels = shape.input_channels;
  const int64_t padded = round_up(channels, kLanes);
  const int64_t size = shape.taps() * padded;
  const int64_t rows = shape.samples * shape.y.output;
  const int64_t piece =
      std::max(divide_up(rows, kMostParts), divide_up<int64_t>(128, shape.x.output));
  const int64_t parts = divide_up(rows, piece);
  const auto sums = allocate_floats(parts * size);
  const Links down = Links::of_outputs(shape.y);

  for_each_piece(rows, piece, [&](int64_t begin, int64_t end) {
    float* const own = sums.get() + begin / piece * size;
    std::fill_n(own, size, 0.0F);
    for (int64_t row = begin; row < end; ++row) {
      for (const auto [y_from, y_tap] : down[row % shape.y.output]) {
        const int64_t input_row = row / shape.y.output * shape.y.input + y_from;
        add_row(shape.x, channels, job.input + input_row * shape.x.input * channels,
                job.output_gradient + row * shape.x.output * channels,
                own + y_tap * shape.x.kernel * padded);
      }
    }
  });
  add_parts(sums.get(), parts, size, size, sums.get());
  transpose<false>(sums.get(), padded, shape.taps(), channels, job.result, shape.taps());
}

}  // namespace

template <>
void Depthwise::run<kIsa>() const {
  const Images inputs{shape.y.input, shape.x.input};
  const Images outputs{shape.y.output, shape.x.output};
  switch (pass) {
    case Pass::output:
      return filter(*this, input, inputs, Links::of_outputs(shape.y), Links::of_outputs(shape.x),
                    outputs);
    case Pass::input_gradient:
      return filter(*this, output_gradient, outputs, Links::of_inputs(shape.y),
                    Links::of_inputs(shape.x), inputs);
    case Pass::weight_gradient: return weight_gradient(*this);
  }
}

}  // namespace stoker::kernels
