#include "stoker/kernels/transpose.h"

#include "stoker/kernels/cpu/shuffle.h"
#include "stoker/kernels/threads.h"

namespace stoker::kernels {

template <>
void Transpose::run<kIsa>() const {
  constexpr int64_t kSide = 128;
  const int64_t down = divide_up(rows, kSide);
  const int64_t across = divide_up(columns, kSide);
  const int64_t block_size = std::min(rows, kSide) * std::min(columns, kSide);
  for_each_row(batch * down * across, block_size, [&](int64_t block) {
    const int64_t start = block / (down * across) * rows * columns;
    const int64_t top = block / across % down * kSide;
    const int64_t left = block % across * kSide;
    transpose<false>(input + start + top * columns + left, columns, std::min(kSide, rows - top),
                     std::min(kSide, columns - left), output + start + left * rows + top, rows);
  });
}

}  // namespace stoker::kernels
