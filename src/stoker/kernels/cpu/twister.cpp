#include "stoker/kernels/cpu/twister.h"

#include <algorithm>
#include <array>

namespace stoker::kernels {

template <>
void FindState::run<kIsa>() const {
  constexpr int64_t kAtOnce = 8;
  alignas(64) std::array<uint32_t, (kAtOnce + 1) * Twister::kWords> sequence;
  std::ranges::copy(*words, sequence.begin());
  *is_found = false;
  for (int64_t tried = 0; tried < most_states; tried += kAtOnce) {
    twist(sequence.data(), kAtOnce * Twister::kWords);
    for (int64_t first = 0; first < kAtOnce * Twister::kWords; first += Twister::kWords) {
      if (sequence[first + 1] != mark[0] || sequence[first + 2] != mark[1]) continue;
      std::copy_n(&sequence[first], Twister::kWords, words->begin());
      *is_found = true;
      return;
    }
    std::copy_n(&sequence[kAtOnce * Twister::kWords], Twister::kWords, sequence.begin());
  }
}

}  // namespace stoker::kernels
