#include "stoker/kernels/softmax.h"

#include <ATen/ops/_softmax.h>
#include <ATen/ops/_softmax_backward_data.h>

#include "stoker/kernels/threads.h"
#include "stoker/ops/route.h"

namespace stoker::ops {
namespace {

/// Forward if `gradient` is undefined, else backward.
at::Tensor over_rows(Isa isa, const at::Tensor& input, const at::Tensor& gradient = {}) {
  const at::Tensor values = input.contiguous();
  const at::Tensor upstream = gradient.defined() ? gradient.contiguous() : gradient;
  at::Tensor output = at::empty(input.sizes(), input.options());
  kernels::run(isa,
               kernels::Softmax{input.numel() / input.size(-1), input.size(-1), array_of(values),
                                array_of(upstream), mutable_array_of(output)});
  return output;
}

bool softmax_agrees(Isa isa) {
  const at::Tensor x = runtime::sample({3, 37}).mul_(4);
  const at::Tensor upstream = runtime::sample({3, 37}, 1);
  const at::Tensor y = at::_softmax(x, 1, false);
  return runtime::nearly_equal(over_rows(isa, x), y) &&
         runtime::nearly_equal(over_rows(isa, y, upstream),
                               at::_softmax_backward_data(upstream, y, 1, at::kFloat));
}

constinit const runtime::KernelChoice kSoftmaxChoice("softmax", &softmax_agrees, Isa::avx2);

Routed<at::Tensor> route_softmax(const at::Tensor& input, const at::Tensor& gradient, int64_t dim) {
  if (!plain_and_alike(input, gradient)) return kUnusualTensor;
  if (input.dim() == 0 || input.numel() == 0 ||
      (is_half(input) && input.size(-1) > kernels::kWorkspaceFloats)) {
    return kUnusualShape;
  }
  if (dim != -1 && dim != input.dim() - 1) return Declined{"not over the last dimension"};
  const std::optional<Isa> isa = kSoftmaxChoice.get();
  if (!isa) return kNoKernel;
  return over_rows(*isa, input, gradient);
}

Routed<at::Tensor> softmax(const at::Tensor& input, int64_t dim, bool half_to_float) {
  if (half_to_float) return kUnusualTensor;
  return route_softmax(input, {}, dim);
}

Routed<at::Tensor> softmax_backward(const at::Tensor& gradient, const at::Tensor& output,
                                    int64_t dim, at::ScalarType input_type) {
  if (!gradient.defined() || input_type != output.scalar_type()) return kUnusualTensor;
  if (gradient.sizes() != output.sizes()) return kUnusualShape;
  return route_softmax(output, gradient, dim);
}

const Route<at::_ops::_softmax, &softmax> kSoftmax;
const Route<at::_ops::_softmax_backward_data, &softmax_backward> kSoftmaxBackward;

}  // namespace
}  // namespace stoker::ops
