#pragma once

// Activations on vectors. Each rounds as the op that it stands for does, so that a result is the
// same whether or not it was fused into a norm.

#include "stoker/kernels/channelwise.h"
#include "stoker/kernels/cpu/math.h"

namespace stoker::kernels::inline STOKER_ISA::nonlinearity {

/// Rounds as a division does, which takes several times as long (Markstein, 1990).
template <int Divisor>
Vec divided_by(Vec value) {
#if defined(STOKER_AVX512) || defined(STOKER_AVX2)
  constexpr float kReciprocal = 1.0F / Divisor;
  const Vec estimate = value * kReciprocal;
  const Vec remainder = scale_and_add(-Divisor, estimate, value);
  return abs(value) < kInfinity ? scale_and_add(kReciprocal, remainder, estimate) : estimate;
#else
  return value / float{Divisor};
#endif
}

struct None {
  static Vec value(Vec y) { return y; }
  static Vec gradient(Vec /*y*/, Vec upstream) { return upstream; }
};

struct Relu {
  static Vec value(Vec y) { return max(Vec{}, y); }
  static Vec gradient(Vec y, Vec upstream) { return y <= 0.0F ? Vec{} : upstream; }
};

struct Hardtanh {
  Vec value(Vec y) const { return y > high ? splat(high) : max(splat(low), y); }
  Vec gradient(Vec y, Vec upstream) const { return ((y > low) & (y < high)) ? upstream : Vec{}; }

  float low, high;
};

struct LeakyRelu {
  Vec value(Vec y) const { return gradient(y, y); }
  Vec gradient(Vec y, Vec upstream) const { return y > 0.0F ? upstream : upstream * slope; }

  float slope;
};

struct Hardswish {
  static Vec value(Vec y) { return divided_by<6>(y * Hardtanh{0, 6}.value(y + 3.0F)); }
  static Vec gradient(Vec y, Vec upstream) {
    const Vec rising = y >= 3.0F ? upstream : upstream * (divided_by<3>(y) + 0.5F);
    return y <= -3.0F ? Vec{} : rising;
  }
};

struct Silu {
  static Vec value(Vec y) { return y * logistic_gate(y).value; }
  static Vec gradient(Vec y, Vec upstream) {
    const Gate gate = logistic_gate(y);
    return upstream * (gate.value + y * gate.slope);
  }
};

/// Calls `work` with one of those.
void visit(const Nonlinearity& activation, const auto& work) {
  using enum Nonlinearity::Kind;
  switch (activation.kind) {
    case none: return work(None{});
    case relu: return work(Relu{});
    case hardtanh: return work(Hardtanh{activation.low, activation.high});
    case leaky_relu: return work(LeakyRelu{activation.slope});
    case hardswish: return work(Hardswish{});
    case silu: return work(Silu{});
  }
}

}  // namespace stoker::kernels::inline STOKER_ISA::nonlinearity
