#include "stoker/kernels/activation.h"

#include <numbers>

#include "stoker/kernels/cpu/map.h"
#include "stoker/kernels/cpu/math.h"
#include "stoker/kernels/cpu/scan.h"
#include "stoker/kernels/threads.h"

namespace stoker::kernels {
namespace {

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

}  // namespace stoker::kernels
