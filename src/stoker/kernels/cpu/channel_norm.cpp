#include "stoker/kernels/channel_norm.h"

#include <algorithm>

#include "stoker/kernels/cpu/formats.h"
#include "stoker/kernels/threads.h"

namespace stoker::kernels {
namespace {

/// Rows that are summed in fp32 before the sums go on in float64.
int64_t rows_per_piece(int64_t channels) {
  return std::clamp<int64_t>(kElementsPerTask / channels, 64, 256);
}

/// Adds `term(row, column, count)` over `rows` rows into `sums`, which is padded to whole vectors.
/// Memory is read in its own order, eight rows at a time.
template <class Term>
void sum_columns(int64_t rows, int64_t channels, float* sums, const Term& term) {
  constexpr int kBand = 8;
  std::fill_n(sums, round_up(channels, kLanes), 0.0F);
  for (int64_t top = 0; top < rows; top += kBand) {
    const int64_t bottom = std::min(rows, top + kBand);
    for_each_vector(0, channels, [&](int64_t column, int64_t count) {
      Vec sum{};
      if (bottom - top == kBand) {
#pragma GCC unroll 8
        for (int row = 0; row < kBand; ++row)
          sum += term((top + row) * channels + column, column, count);
      } else {
        for (int64_t row = top; row < bottom; ++row)
          sum += term(row * channels + column, column, count);
      }
      store(sums + column, load(sums + column) + sum);
    });
  }
}

/// The piece's own mean and its squared deviations from that. The second pass finds it in cache.
/// Measured from the first row, the mean of a constant channel is exact.
template <class Element>
void moments_of_piece(const Element* x, int64_t rows, int64_t channels, float* means,
                      float* squares) {
  sum_columns(rows, channels, means, [=](int64_t at, int64_t column, int64_t count) {
    return load(x + at, count) - load(x + column, count);
  });
  for_each_vector(0, channels, [=](int64_t i, int64_t count) {
    store(means + i, load(x + i, count) + load(means + i) / static_cast<float>(rows));
  });
  sum_columns(rows, channels, squares, [=](int64_t at, int64_t column, int64_t count) {
    __builtin_prefetch(x + at + rows * channels, 0, 2);
    const Vec centred = load(x + at, count) - load(means + column);
    return centred * centred;
  });
}

template <class Element>
void gradient_sums_of_piece(const Element* x, const Element* dy, const float* centres, int64_t rows,
                            int64_t channels, float* sums, float* products) {
  sum_columns(rows, channels, products, [=](int64_t at, int64_t column, int64_t count) {
    return load(dy + at, count) * (load(x + at, count) - load(centres + column, count));
  });
  sum_columns(rows, channels, sums, [=](int64_t at, int64_t /*column*/, int64_t count) {
    __builtin_prefetch(x + at + rows * channels, 0, 2);
    return load(dy + at, count);
  });
}

template <class Element>
void affine_rows(const ChannelAffine job, int64_t sample, int64_t top, int64_t bottom) {
  const int64_t channels = job.shape.channels;
  for (int64_t row = top; row < bottom; ++row) {
    const int64_t start = (sample * job.shape.rows + row) * channels;
    for_each_vector(0, channels, [&](int64_t column, int64_t count) {
      const int64_t c = sample * channels + column;
      const int64_t at = start + column;
      Vec value = (load(job.input.as<Element>() + at, count) - load(job.centres + c, count)) *
                      load(job.input_scales + c, count) +
                  load(job.shifts + c, count);
      if (job.gradient) {
        value +=
            load(job.gradient.as<Element>() + at, count) * load(job.gradient_scales + c, count);
      }
      store(job.output.as<Element>() + at, value, count);
    });
  }
}

}  // namespace

template <>
void ChannelSums::run<kIsa>() const {
  const int64_t rows = shape.rows;
  const int64_t channels = shape.channels;
  const int64_t piece = rows_per_piece(channels);
  const int64_t pieces = divide_up(rows, piece);
  const int64_t padded = round_up(channels, 16);
  const auto parts = allocate_floats(shape.samples * pieces * 2 * padded);
  const auto height = [&](int64_t index) { return std::min(piece, rows - index * piece); };

  for_each_task(shape.samples * pieces, [&](int64_t task) {
    const int64_t sample = task / pieces;
    const int64_t start = (sample * rows + task % pieces * piece) * channels;
    float* own = parts.get() + task * 2 * padded;
    with_float_or_half(input.format, [&]<class Element> {
      const Element* x = input.as<Element>() + start;
      if (!gradient) return moments_of_piece(x, height(task % pieces), channels, own, own + padded);
      gradient_sums_of_piece(x, gradient.as<Element>() + start, centres + sample * channels,
                             height(task % pieces), channels, own, own + padded);
    });
  });

  for_each_row(shape.samples, pieces * channels, [&](int64_t sample) {
    double* const firsts = first + sample * channels;
    double* const seconds = second + sample * channels;
    std::fill_n(firsts, channels, 0.0);
    std::fill_n(seconds, channels, 0.0);
    int64_t seen = 0;
    for (int64_t index = 0; index < pieces; ++index) {
      const float* own = parts.get() + (sample * pieces + index) * 2 * padded;
      // Chan's rule merges the means and squared deviations of two sets.
      const auto before = static_cast<double>(seen);
      seen += height(index);
      const double share = static_cast<double>(height(index)) / static_cast<double>(seen);
      for (int64_t c = 0; c < channels; ++c) {
        const double shift = own[c] - firsts[c];
        firsts[c] += gradient ? own[c] : shift * share;
        seconds[c] += own[padded + c] + (gradient ? 0 : shift * shift * before * share);
      }
    }
  });
}

template <>
void ChannelAffine::run<kIsa>() const {
  const int64_t channels = shape.channels;
  const int64_t piece = rows_per_task(channels);
  const int64_t pieces = divide_up(shape.rows, piece);
  for_each_task(shape.samples * pieces, [&](int64_t task) {
    const int64_t top = task % pieces * piece;
    with_float_or_half(input.format, [&]<class Element> {
      affine_rows<Element>(*this, task / pieces, top, std::min(shape.rows, top + piece));
    });
  });
}

}  // namespace stoker::kernels
