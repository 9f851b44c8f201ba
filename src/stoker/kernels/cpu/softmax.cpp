#include "stoker/kernels/softmax.h"

#include "stoker/kernels/cpu/math.h"
#include "stoker/kernels/cpu/prefetch.h"
#include "stoker/kernels/threads.h"

namespace stoker::kernels {
namespace {

/// Where a row's powers wait in fp32 for their sum, so that the result is rounded only once.
float* room_for_powers(float* output) { return output; }
float* room_for_powers(const void* /*half_output*/) { return workspace(); }

template <class Element>
[[gnu::flatten]] void forward(const Softmax job, int64_t row) {
  const Element* x = job.input.as<Element>() + row * job.columns;
  Element* y = job.output.as<Element>() + row * job.columns;
  float* powers = room_for_powers(y);
  const RowPrefetch fetch_next_x = prefetch_after(x, job, row);
  const float top = largest(x, job.columns);
  const float scale = 1 / sum_over(job.columns, [=](int64_t i, int64_t count) {
                        fetch_next_x(i);
                        const Vec power = exp(load(x + i, count) - top);
                        store(powers + i, power, count);
                        return power;
                      });
  for_each_vector(0, job.columns, [=](int64_t i, int64_t count) {
    store(y + i, load(powers + i, count) * scale, count);
  });
}

template <class Element>
[[gnu::flatten]] void backward(const Softmax job, int64_t row) {
  const Element* y = job.input.as<Element>() + row * job.columns;
  const Element* dy = job.gradient.as<Element>() + row * job.columns;
  Element* dx = job.output.as<Element>() + row * job.columns;
  const RowPrefetch fetch_dx(dx, job.columns);
  const float mean = sum_over(job.columns, [=](int64_t i, int64_t count) {
    fetch_dx(i);
    return load(y + i, count) * load(dy + i, count);
  });
  const RowPrefetch fetch_next_y = prefetch_after(y, job, row);
  const RowPrefetch fetch_next_dy = prefetch_after(dy, job, row);
  for_each_vector(0, job.columns, [=](int64_t i, int64_t count) {
    fetch_next_y(i);
    fetch_next_dy(i);
    store(dx + i, load(y + i, count) * (load(dy + i, count) - mean), count);
  });
}

}  // namespace

template <>
void Softmax::run<kIsa>() const {
  with_float_or_half(input.format, [this]<class Element> {
    for_each_row(rows, columns, [this](int64_t row) {
      gradient ? backward<Element>(*this, row) : forward<Element>(*this, row);
    });
  });
}

}  // namespace stoker::kernels
