#include <ATen/ops/convolution_backward.h>
#include <ATen/ops/convolution.h>

#include "stoker/ops/route.h"

namespace stoker::ops {
namespace {

constexpr auto kChannelsLast = at::MemoryFormat::ChannelsLast;
constexpr c10::DispatchKeySet kCpu(c10::DispatchKey::CPU);

bool is_image_batch(const at::Tensor& tensor) { return is_plain_float(tensor) && tensor.dim() == 4; }

Routed<at::Tensor> convolution(const at::Tensor& input, const at::Tensor& weight,
                               const std::optional<at::Tensor>& bias, c10::SymIntArrayRef stride,
                               c10::SymIntArrayRef padding, c10::SymIntArrayRef dilation,
                               bool transposed, c10::SymIntArrayRef output_padding,
                               const c10::SymInt& groups) {
  if (!is_image_batch(input) || !is_image_batch(weight) || c10::InferenceMode::is_enabled()) return kUnusualShape;
  return at::_ops::convolution::redispatch(kCpu, input.contiguous(kChannelsLast), weight, bias,
                                           stride, padding, dilation, transposed, output_padding,
                                           groups);
}

bool with_channels_last(const runtime::ScopeSettings& scope) { return scope.channels_last; }

const Route<at::_ops::convolution, &convolution, nullptr, &with_channels_last> kConvolution;

}  // namespace
}  // namespace stoker::ops
