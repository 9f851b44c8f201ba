#include <algorithm>

#include "stoker/kernels/cpu/formats.h"
#include "stoker/kernels/cpu/image_source.h"
#include "stoker/kernels/threads.h"

namespace stoker::kernels {
namespace {

/// The taps that an output position finds inside the input.
Range taps_inside(const Axis& axis, int64_t output) {
  const int64_t start = output * axis.stride - axis.padding;
  if (start >= 0 && start + (axis.kernel - 1) * axis.dilation < axis.input) return {0, axis.kernel};
  const auto taps_before = [&](int64_t position) {
    return std::min(divide_up(std::max<int64_t>(position - start, 0), axis.dilation), axis.kernel);
  };
  return {taps_before(0), taps_before(axis.input) - taps_before(0)};
}

template <class From, class To>
[[gnu::flatten]] void copy_runs(const From* from, int64_t from_stride, int64_t runs, int64_t size,
                                To* to, int64_t to_stride) {
  for (; runs > 0; --runs, from += from_stride, to += to_stride) {
    if constexpr (std::is_same_v<To, float>) {
      convert(from, size, to);
    } else {
      std::copy_n(from, size, to);
    }
  }
}

/// `To` is float, or the same as `From`.
template <class From, class To>
void copy_patches(const ConvolutionShape& shape, const From* images, Range pixels, To* patches,
                  int64_t stride) {
  const Axis y = shape.y;
  const Axis x = shape.x;
  const int64_t channels = shape.input_channels;
  const int64_t row_step = y.dilation * x.input * channels;
  const int64_t clear_end = (x.input + x.padding - (x.kernel - 1) * x.dilation - 1) / x.stride + 1;
  for (int64_t pixel = pixels.first; pixel < pixels.end();) {
    const int64_t row = pixel / x.output;
    const Range down = taps_inside(y, row % y.output);
    const int64_t top = row / y.output * y.input + row % y.output * y.stride - y.padding;
    const From* const first_row = images + (top + down.first * y.dilation) * x.input * channels;
    const int64_t end = std::min(pixels.end(), (row + 1) * x.output);
    while (pixel < end) {
      const int64_t column = pixel - row * x.output;
      const Range across = taps_inside(x, column);
      // Pixels that are clear of both sides are copied together.
      const int64_t alike = across.count < x.kernel ? 1 : std::min(end - pixel, clear_end - column);
      for (int64_t i = 0; (down.count < y.kernel || across.count < x.kernel) && i < alike; ++i) {
        std::fill_n(patches + i * stride, shape.depth(), To{});
      }
      // Without dilation, a row of taps is one run of memory.
      const int64_t run = x.dilation == 1 ? across.count : 1;
      for (int64_t tap = across.first; tap < across.end(); tap += run) {
        const From* from =
            first_row + (column * x.stride - x.padding + tap * x.dilation) * channels;
        To* to = patches + (down.first * x.kernel + tap) * channels;
        for (int64_t i = 0; i < down.count; ++i, from += row_step, to += x.kernel * channels) {
          copy_runs(from, x.stride * channels, alike, run * channels, to, stride);
        }
      }
      pixel += alike;
      patches += alike * stride;
    }
  }
}

}  // namespace

inline namespace STOKER_ISA {

void gather_patches(const ConvolutionShape& shape, Array images, Range pixels, float* patches,
                    int64_t stride) {
  with_float_or_half(images.format, [&]<class Element> {
    copy_patches(shape, images.as<Element>(), pixels, patches, stride);
  });
}

}  // namespace STOKER_ISA

template <>
void GatherPatches::run<kIsa>() const {
  const int64_t depth = shape.depth();
  parallel_for(pixels, rows_per_task(depth), [&](int64_t begin, int64_t end) {
    const Range own{first_pixel + begin, end - begin};
    const MutableArray to = patches.from(begin * depth);
    if (to.format == Format::f32) return gather_patches(shape, images, own, to.as<float>(), depth);
    copy_patches(shape, images.as<uint16_t>(), own, to.as<uint16_t>(), depth);
  });
}

template <>
void SumPatches::run<kIsa>() const {
  const int64_t channels = shape.input_channels;
  const int64_t depth = shape.depth();
  const Axis y = shape.y;
  const Axis x = shape.x;
  const TapTable down = TapTable::of_inputs(y);
  const TapTable across = TapTable::of_inputs(x);
  with_float_or_half(images.format, [&]<class Element> {
    for_each_row(shape.samples * y.input * x.input, channels, [&](int64_t pixel) {
      const int64_t row = pixel / x.input;
      const float* const sample = patches + row / y.input * y.output * x.output * depth;
      const auto rows = down[row % y.input];
      const auto columns = across[pixel % x.input];
      for_each_vector(0, channels, [&](int64_t c, int64_t count) {
        Vec sum{};
        for (const auto [y_to, y_tap] : rows) {
          for (const auto [x_to, x_tap] : columns) {
            const float* const patch = sample + (y_to * x.output + x_to) * depth;
            sum += load(patch + (y_tap * x.kernel + x_tap) * channels + c, count);
          }
        }
        store(images.as<Element>() + pixel * channels + c, sum, count);
      });
    });
  });
}

}  // namespace stoker::kernels
