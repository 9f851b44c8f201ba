#include "stoker/kernels/cpu/shuffle.h"
#include "stoker/kernels/matrix.h"
#include "stoker/kernels/threads.h"

namespace stoker::kernels {
namespace {

/// Any 16 bits, which go through a lane unchanged.
struct HalfWord {
  using Code = uint16_t;

  static Vec decode(Words codes) { return from_bits(codes); }
  static Words encode(Vec value) { return bits_of(value); }

  Code code;
};

}  // namespace

template <>
void Transpose::run<kIsa>() const {
  constexpr int64_t kSide = 128;
  const int64_t down = divide_up(rows, kSide);
  const int64_t across = divide_up(columns, kSide);
  const int64_t block_size = std::min(rows, kSide) * std::min(columns, kSide);
  for_each_row(batch * down * across, block_size, [&](int64_t block) {
    const int64_t start = block / (down * across) * rows * columns;
    const int64_t top = block / across % down * kSide;
    const int64_t left = block % across * kSide;
    const int64_t height = std::min(kSide, rows - top);
    const int64_t width = std::min(kSide, columns - left);
    const Array from = input.from(start + top * columns + left);
    const MutableArray to = output.from(start + left * rows + top);
    if (from.format == Format::f32) {
      return transpose<false>(from.as<float>(), columns, height, width, to.as<float>(), rows);
    }
    float* const lanes = workspace();
    const int64_t stride = round_up(height, kLanes);
    transpose<true>(from.as<HalfWord>(), columns, height, width, lanes, stride);
    for (int64_t row = 0; row < width; ++row) {
      convert(lanes + row * stride, height, to.as<HalfWord>() + row * rows);
    }
  });
}

}  // namespace stoker::kernels
