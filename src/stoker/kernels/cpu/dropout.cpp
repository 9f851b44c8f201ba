#include "stoker/kernels/dropout.h"

#include "stoker/kernels/cpu/formats.h"
#include "stoker/kernels/cpu/philox.h"
#include "stoker/kernels/threads.h"

namespace stoker::kernels {

template <>
void DrawMask::run<kIsa>() const {
  parallel_for(count, kElementsPerTask / 32, [&](int64_t begin, int64_t end) {
    draw_words(bits, begin, end - begin, words + begin);
  });
}

template <>
void ApplyMask::run<kIsa>() const {
  with_float_or_half(input.format, [this]<class Element> {
    parallel_for(size, kElementsPerTask, [this](int64_t begin, int64_t end) {
      for_each_vector(begin, end, [job = *this](int64_t i, int64_t count) {
        const Vec factor = keep_lanes(bits_at(job.words, i), splat(job.scale));
        store(job.output.as<Element>() + i, load(job.input.as<Element>() + i, count) * factor,
              count);
      });
    });
  });
}

}  // namespace stoker::kernels
