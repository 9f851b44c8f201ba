#include <algorithm>

#include "stoker/kernels/convolution.h"
#include "stoker/kernels/cpu/links.h"
#include "stoker/kernels/threads.h"

namespace stoker::kernels {
namespace {

void copy(const float* from, int64_t size, float* to) {
  for_each_vector(0, size,
                  [=](int64_t i, int64_t count) { store(to + i, load(from + i, count), count); });
}

}  // namespace

template <>
void GatherPatches::run<kIsa>() const {
  const int64_t channels = shape.input_channels;
  const int64_t depth = shape.taps() * channels;
  const Axis y = shape.y;
  const Axis x = shape.x;
  const Links down = Links::of_outputs(y);
  const Links across = Links::of_outputs(x);
  for_each_row(shape.samples * y.output, x.output * depth, [&](int64_t row) {
    const float* const image = images + row / y.output * y.input * x.input * channels;
    const auto rows = down[row % y.output];
    for (int64_t output = 0; output < x.output; ++output) {
      float* const patch = patches + (row * x.output + output) * depth;
      const auto columns = across[output];
      if (std::ssize(rows) < y.kernel || std::ssize(columns) < x.kernel)
        std::fill_n(patch, depth, 0.0F);
      // Without dilation, a row of taps is one run of memory.
      const int64_t run = x.dilation == 1 ? std::ssize(columns) : 1;
      for (const auto [y_from, y_tap] : rows) {
        for (int64_t i = 0; i < std::ssize(columns); i += run) {
          copy(image + (y_from * x.input + columns[i].position) * channels, run * channels,
               patch + (y_tap * x.kernel + columns[i].tap) * channels);
        }
      }
    }
  });
}

template <>
void SumPatches::run<kIsa>() const {
  const int64_t channels = shape.input_channels;
  const int64_t depth = shape.taps() * channels;
  const Axis y = shape.y;
  const Axis x = shape.x;
  const Links down = Links::of_inputs(y);
  const Links across = Links::of_inputs(x);
  for_each_row(shape.samples * y.input, x.input * channels, [&](int64_t row) {
    const float* const sample = patches + row / y.input * y.output * x.output * depth;
    const auto rows = down[row % y.input];
    for (int64_t input = 0; input < x.input; ++input) {
      float* const pixel = images + (row * x.input + input) * channels;
      const auto columns = across[input];
      for_each_vector(0, channels, [&](int64_t c, int64_t count) {
        Vec sum{};
        for (const auto [y_to, y_tap] : rows) {
          for (const auto [x_to, x_tap] : columns) {
            const float* const patch = sample + (y_to * x.output + x_to) * depth;
            sum += load(patch + (y_tap * x.kernel + x_tap) * channels + c, count);
          }
        }
        store(pixel + c, sum, count);
      });
    }
  });
}

}  // namespace stoker::kernels
