#include <algorithm>

#include "stoker/kernels/convolution.h"
#include "stoker/kernels/cpu/formats.h"
#include "stoker/kernels/cpu/tap_table.h"
#include "stoker/kernels/threads.h"

namespace stoker::kernels {
namespace {

/// Calls `work(output, input)` wherever a tap is inside the sequence. Usual strides are constants,
/// for the compiler to vectorise.
void for_each_inside(const Axis& axis, int64_t tap, const auto& work) {
  const int64_t offset = tap * axis.dilation - axis.padding;
  const Range outputs = outputs_reading(axis, tap);
  const auto loop = [&](auto stride) {
    for (int64_t i = outputs.first; i < outputs.end(); ++i) work(i, i * stride + offset);
  };
  if (axis.stride == 1) return loop(std::integral_constant<int64_t, 1>{});
  if (axis.stride == 2) return loop(std::integral_constant<int64_t, 2>{});
  loop(axis.stride);
}

template <class Element>
void gather_taps(const GatherSequence& job) {
  const Axis axis = job.axis;
  for_each_row(job.channels * axis.kernel, axis.output, [&](int64_t row) {
    const Element* const from = job.sequence.as<Element>() + row / axis.kernel * axis.input;
    Element* const to = job.patches.as<Element>() + row * axis.output;
    const Range inside = outputs_reading(axis, row % axis.kernel);
    std::fill(to, to + inside.first, Element{});
    std::fill(to + inside.end(), to + axis.output, Element{});
    for_each_inside(axis, row % axis.kernel,
                    [=](int64_t output, int64_t input) { to[output] = from[input]; });
  });
}

/// Some inputs of one channel, from that channel's patches.
void sum_taps(Axis axis, Range inputs, const float* patches, float* to) {
  axis.padding += inputs.first;
  axis.input = inputs.count;
  std::fill_n(to, axis.input, 0.0F);
  for (int64_t tap = 0; tap < axis.kernel; ++tap) {
    const float* const from = patches + tap * axis.output;
    for_each_inside(axis, tap, [=](int64_t output, int64_t input) { to[input] += from[output]; });
  }
}

}  // namespace

template <>
void GatherSequence::run<kIsa>() const {
  sequence.format == Format::f32 ? gather_taps<float>(*this) : gather_taps<uint16_t>(*this);
}

template <>
void SumSequence::run<kIsa>() const {
  constexpr int64_t kChunk = 4096;
  for_each_row(channels, axis.kernel * axis.output, [&](int64_t channel) {
    const float* const from = patches + channel * axis.kernel * axis.output;
    const MutableArray to = sequence.from(channel * axis.input);
    if (to.format == Format::f32) return sum_taps(axis, {0, axis.input}, from, to.as<float>());
    for (int64_t index = 0; index * kChunk < axis.input; ++index) {
      const Range inputs = Range::chunk(index, kChunk, axis.input);
      sum_taps(axis, inputs, from, workspace());
      with_float_or_half(to.format, [&]<class Element> {
        convert(workspace(), inputs.count, to.as<Element>() + inputs.first);
      });
    }
  });
}

}  // namespace stoker::kernels
