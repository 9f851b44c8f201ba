#include "stoker/kernels/softmax.h"

#include "stoker/kernels/cpu/math.h"
#include "stoker/kernels/threads.h"

namespace stoker::kernels {
namespace {

void forward(const float* x, float* y, int64_t size) {
  const float top = largest(x, size);
  const float scale = 1 / sum_over(size, [=](int64_t i, int64_t count) {
                        const Vec power = exp(load(x + i, count) - top);
                        store(y + i, power, count);
                        return power;
                      });
  for_each_vector(
      0, size, [=](int64_t i, int64_t count) { store(y + i, load(y + i, count) * scale, count); });
}

void backward(const float* y, const float* dy, float* dx, int64_t size) {
  const float mean = sum_over(
      size, [=](int64_t i, int64_t count) { return load(y + i, count) * load(dy + i, count); });
  for_each_vector(0, size, [=](int64_t i, int64_t count) {
    store(dx + i, load(y + i, count) * (load(dy + i, count) - mean), count);
  });
}

}  // namespace

template <>
void Softmax::run<kIsa>() const {
  for_each_row(rows, columns, [&](int64_t row) {
    const int64_t start = row * columns;
    if (gradient) return backward(input + start, gradient + start, output + start, columns);
    forward(input + start, output + start, columns);
  });
}

}  // namespace stoker::kernels
