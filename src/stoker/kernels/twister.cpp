#include "stoker/kernels/twister.h"

#include <algorithm>
#include <bit>
#include <bitset>
#include <map>
#include <mutex>
#include <vector>

#include "stoker/core/fork_safe_mutex.h"

namespace stoker::kernels {
namespace {

constexpr size_t kStateBits = 32 * Twister::kWords;

/// The exponents in the characteristic polynomial of the whole state, but for the highest.
std::vector<size_t> characteristic_terms() {
  std::bitset<kStateBits + 1> sum = 1;
  for (int bit = 0; bit < 32; ++bit) {
    const int next_word = bit < 31 ? 1 : 0;  // A twist takes its low 31 bits from the next word.
    sum = (sum << (Twister::kWords - next_word)) ^ (sum << (Twister::kMiddle - next_word));
    sum[0] = (Twister::kMatrix >> bit & 1) != 0;
  }
  sum <<= 31;  // For the first word's low bits, on which nothing depends.
  std::vector<size_t> terms;
  for (size_t exponent = 0; exponent < kStateBits; ++exponent) {
    if (sum[exponent]) terms.push_back(exponent);
  }
  return terms;
}

/// factor^2 t^shift, modulo the characteristic polynomial. `shift` is 0 or 1.
JumpPolynomial square_and_shift(const JumpPolynomial& factor, uint64_t shift) {
  static const std::vector<size_t> terms = characteristic_terms();
  JumpPolynomial remainder;
  constexpr size_t kSize = remainder.size();
  std::array<uint64_t, 2 * kSize> product{};
  for (size_t i = 0; i < kStateBits; ++i) {
    product[i / 32] |= (factor[i / 64] >> (i % 64) & 1) << (2 * (i % 32) + shift);
  }
  // The terms are over 64 below the highest, so a whole element can be replaced at once.
  for (size_t high = 2 * kSize - 1; high >= kSize; --high) {
    const uint64_t bits = product[high];
    if (bits == 0) continue;
    for (const size_t term : terms) {
      const size_t at = high - kSize + term / 64;
      product[at] ^= bits << (term % 64);
      product[at + 1] ^= bits >> 1 >> (63 - term % 64);
    }
  }
  std::copy_n(product.begin(), kSize, remainder.begin());
  return remainder;
}

}  // namespace

const JumpPolynomial& jump_polynomial(int64_t distance) {
  static auto& known = *new std::map<int64_t, JumpPolynomial>;  // Threads may outlive statics.
  std::unique_lock lock(fork_safe_mutex<Twister>());
  if (const auto found = known.find(distance); found != known.end()) return found->second;
  lock.unlock();
  const auto exponent = static_cast<uint64_t>(distance);
  JumpPolynomial power{1};
  for (auto digits = std::bit_width(exponent); digits > 0; --digits) {
    power = square_and_shift(power, exponent >> (digits - 1) & 1);
  }
  lock.lock();
  return known.emplace(distance, power).first->second;
}

}  // namespace stoker::kernels
