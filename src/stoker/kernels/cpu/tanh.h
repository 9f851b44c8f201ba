#pragma once

#include "stoker/kernels/cpu/math.h"

namespace stoker::kernels::inline STOKER_ISA {

/// Near zero the quotient would cancel, so a series takes over (Moshier's, from Cephes).
inline Vec tanh(Vec x) {
  const Vec size = abs(x);
  const Vec small = exp(-2.0F * size);
  const Vec far = (1.0F - small) / (1.0F + small);
  const Vec square = x * x;
  const Vec near = size + size * square *
                              polynomial(square, -3.33332819422e-1F, 1.33314422036e-1F,
                                         -5.37397155531e-2F, 2.06390887954e-2F, -5.70498872745e-3F);
  return from_bits(bits_of(square < 0.39F ? near : far) | (bits_of(x) & 0x80000000U));
}

}  // namespace stoker::kernels::inline STOKER_ISA
