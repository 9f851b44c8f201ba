#include "stoker/kernels/fp8.h"

#include <algorithm>
#include <limits>
#include <vector>

#include "stoker/kernels/cpu/formats.h"
#include "stoker/kernels/threads.h"

namespace stoker::kernels {
namespace {

/// Magnitudes are compared by their bits, by which NaN is the largest.
template <class Element>
float largest_magnitude(const Element* values, int64_t size) {
  std::vector<uint32_t> tops(divide_up(size, kElementsPerTask) + 1);
  for_each_piece(size, kElementsPerTask, [&](int64_t begin, int64_t end) {
    Words top{};
    for_each_vector(begin, end, [&](int64_t i, int64_t count) {
      const Words bits = bits_of(abs(load(values + i, count)));
      top = bits > top ? bits : top;
    });
    uint32_t& piece = tops[begin / kElementsPerTask];
    for (int lane = 0; lane < kLanes; ++lane) piece = std::max<uint32_t>(piece, top[lane]);
  });
  return std::bit_cast<float>(std::ranges::max(tops));
}

template <class From, class To>
float quantise(const From* from, int64_t size, To* to, Format format) {
  const float top = largest_magnitude(from, size);
  const float scale = fp8_scale(format, top);
  for_each_piece(size, kElementsPerTask, [=](int64_t begin, int64_t end) {
    for_each_vector(begin, end, [=](int64_t i, int64_t count) {
      store(to + i, load(from + i, count) * scale, count);
    });
  });
  return std::isfinite(top) ? 1 / scale : std::numeric_limits<float>::quiet_NaN();
}

}  // namespace

template <>
void QuantiseToFp8::run<kIsa>() const {
  *unit = with_float_or_half(input.format, [&]<class From> {
    return output.format == Format::e4m3
               ? quantise(input.as<From>(), size, output.as<E4M3>(), output.format)
               : quantise(input.as<From>(), size, output.as<E5M2>(), output.format);
  });
}

}  // namespace stoker::kernels
