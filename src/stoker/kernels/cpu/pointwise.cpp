#include "stoker/kernels/pointwise.h"

#include <algorithm>
#include <functional>
#include <numbers>
#include <type_traits>

#include "stoker/kernels/cpu/formats.h"
#include "stoker/kernels/cpu/math.h"
#include "stoker/kernels/threads.h"

namespace stoker::kernels {
namespace {

/// output[i] = function(inputs[i]...) for i in [begin, end), a vector at a time. The lanes are in
/// no particular order. The output may be one of the inputs.
template <class Output, class... Inputs>
[[gnu::always_inline]] inline void map_lanes(int64_t begin, int64_t end, const auto& function,
                                             Output* output, const Inputs*... inputs) {
  if constexpr (std::is_same_v<Output, Bf16> && (std::is_same_v<Inputs, Bf16> && ...)) {
    // Each half of a word is the top of a float, so pairs are converted without leaving a lane.
    const auto pairs_at = [](const Bf16* from) {
      Words pairs;
      std::memcpy(&pairs, from, sizeof pairs);
      return pairs;
    };
    for (; begin + 2 * kLanes <= end; begin += 2 * kLanes) {
      const Vec low = function(from_bits(pairs_at(inputs + begin) << 16)...);
      const Vec high = function(from_bits(pairs_at(inputs + begin) & 0xffff0000U)...);
      const Words pairs = Bf16::encode(low) | bits_of(Bf16::round(high));
      std::memcpy(&output[begin].code, &pairs, sizeof pairs);
    }
  }
  for_each_vector(begin, end, [&](int64_t i, int64_t count) {
    store(output + i, function(load(inputs + i, count)...), count);
  });
}

constexpr float kInverseRootTau = std::numbers::inv_sqrtpi_v<float> / std::numbers::sqrt2_v<float>;

/// The normal distribution function, within 1e-7 (Abramowitz and Stegun, 26.2.17).
[[gnu::always_inline]] inline Gate normal_gate(Vec x) {
  const Vec density = exp(-0.5F * x * x) * kInverseRootTau;
  const Vec t = 1.0F / (1.0F + 0.2316419F * abs(x));
  const Vec tail =
      density * t *
      polynomial(t, 0.319381530F, -0.356563782F, 1.781477937F, -1.821255978F, 1.330274429F);
  return {x < 0.0F ? tail : 1.0F - tail, density};
}

/// (1 + tanh u) / 2 is the logistic function of 2 u.
[[gnu::always_inline]] inline Gate tanh_gate(Vec x) {
  constexpr float kLinear = 4 * kInverseRootTau;
  constexpr float kCubic = kLinear * 0.044715F;
  const Vec square = x * x;
  const Gate gate = logistic_gate(x * (kLinear + kCubic * square));
  return {gate.value, gate.slope * (kLinear + 3 * kCubic * square)};
}

template <Gate (*GateOf)(Vec), class Element>
[[gnu::flatten]] void apply_gate(const Activate job, int64_t begin, int64_t end) {
  const Element* input = job.input.as<Element>();
  const Element* gradient = job.gradient.as<Element>();
  Element* output = job.output.as<Element>();
  const auto value = [](Vec x) { return x * GateOf(x).value; };
  const auto derivative = [](Vec x, Vec upstream) {
    if (is_zero(upstream)) return upstream * x;  // Zero, or NaN where the slope would be.
    const Gate gate = GateOf(x);
    return upstream * (gate.value + x * gate.slope);
  };
  gradient ? map_lanes(begin, end, derivative, output, input, gradient)
           : map_lanes(begin, end, value, output, input);
}

template <class Left, class Right>
void combine_run(const Pointwise& job, int64_t size, Left* output, const Left* left,
                 const Right* right) {
  const auto combine = [&](auto operation) {
    left ? map_lanes(0, size, operation, output, left, right)
         : map_lanes(0, size, std::bind_front(operation, job.number), output, right);
  };
  switch (job.operation) {
    case Pointwise::Operation::add: return combine(std::plus());
    case Pointwise::Operation::multiply: return combine(std::multiplies());
    case Pointwise::Operation::tanh:
      return map_lanes(0, size, [](Vec x) { return tanh(x); }, output, right);
  }
}

/// Does elements [begin, end), a run of the innermost dimension at a time.
template <class Left, class Right>
[[gnu::flatten]] void combine_chunk(const Pointwise job, int64_t begin, int64_t end) {
  const auto [columns, rows, planes, volumes] = job.sizes;
  while (begin < end) {
    const int64_t column = begin % columns;
    const int64_t row = begin / columns % rows;
    const int64_t plane = begin / columns / rows % planes;
    const int64_t volume = begin / columns / rows / planes;
    const auto offset_in = [&](const auto& operand) {
      const Pointwise::Dims& strides = operand.strides;
      return column + row * strides[1] + plane * strides[2] + volume * strides[3];
    };
    const int64_t size = std::min(columns - column, end - begin);
    combine_run(job, size, job.output.values.as<Left>() + offset_in(job.output),
                job.left.values ? job.left.values.as<Left>() + offset_in(job.left) : nullptr,
                job.right.values.as<Right>() + offset_in(job.right));
    begin += size;
  }
}

template <class Right>
void combine_with(const Pointwise& job) {
  const auto combine = job.output.values.format == Format::f32 ? &combine_chunk<float, Right>
                                                               : &combine_chunk<Right, Right>;
  const auto [columns, rows, planes, volumes] = job.sizes;
  parallel_for(columns * rows * planes * volumes, kElementsPerTask,
               [&](int64_t begin, int64_t end) { combine(job, begin, end); });
}

}  // namespace

template <>
void Activate::run<kIsa>() const {
  with_float_or_half(input.format, [this]<class Element> {
    const auto apply = function == Activation::gelu   ? &apply_gate<normal_gate, Element>
                       : function == Activation::silu ? &apply_gate<logistic_gate, Element>
                                                      : &apply_gate<tanh_gate, Element>;
    parallel_for(size, kElementsPerTask,
                 [&](int64_t begin, int64_t end) { apply(*this, begin, end); });
  });
}

template <>
void Pointwise::run<kIsa>() const {
  right.values.format == Format::bf16 ? combine_with<Bf16>(*this) : combine_with<F16>(*this);
}

}  // namespace stoker::kernels
