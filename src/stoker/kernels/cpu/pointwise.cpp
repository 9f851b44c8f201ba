#include "stoker/kernels/pointwise.h"

#include <algorithm>
#include <functional>

#include "stoker/kernels/cpu/map.h"
#include "stoker/kernels/cpu/math.h"
#include "stoker/kernels/threads.h"

namespace stoker::kernels {
namespace {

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
void Pointwise::run<kIsa>() const {
  right.values.format == Format::bf16 ? combine_with<Bf16>(*this) : combine_with<F16>(*this);
}

}  // namespace stoker::kernels
