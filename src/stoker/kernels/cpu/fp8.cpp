#include <algorithm>
#include <limits>
#include <vector>

#include "stoker/kernels/cpu/formats.h"
#include "stoker/kernels/quantize.h"
#include "stoker/kernels/threads.h"

namespace stoker::kernels {
namespace {

/// Magnitudes are compared by their bits, by which NaN is the largest.
template <class Element>
float largest_magnitude(const Element* values, int64_t size) {
  std::vector<uint32_t> maxima(divide_up(size, kElementsPerTask) + 1);
  parallel_for(size, kElementsPerTask, [&](int64_t begin, int64_t end) {
    Words amax{};
    for_each_vector(begin, end, [&](int64_t i, int64_t count) {
      const Words bits = bits_of(abs(load(values + i, count)));
      amax = bits > amax ? bits : amax;
    });
    uint32_t& chunk = maxima[begin / kElementsPerTask];
    for (int lane = 0; lane < kLanes; ++lane) chunk = std::max<uint32_t>(chunk, amax[lane]);
  });
  return std::bit_cast<float>(std::ranges::max(maxima));
}

template <class From, class To>
float quantise(const From* from, int64_t size, To* to, Format format) {
  const float amax = largest_magnitude(from, size);
  const float scale = fp8_scale(format, amax);
  parallel_for(size, kElementsPerTask, [=](int64_t begin, int64_t end) {
    for_each_vector(begin, end, [=](int64_t i, int64_t count) {
      store(to + i, load(from + i, count) * scale, count);
    });
  });
  return std::isfinite(amax) ? 1 / scale : std::numeric_limits<float>::quiet_NaN();
}

}  // namespace

template <>
void QuantiseToFp8::run<kIsa>() const {
  *inverse_scale = with_float_or_half(input.format, [&]<class From> {
    return output.format == Format::e4m3
               ? quantise(input.as<From>(), size, output.as<E4M3>(), output.format)
               : quantise(input.as<From>(), size, output.as<E5M2>(), output.format);
  });
}

}  // namespace stoker::kernels
