#include <numeric>

#include "stoker/dispatch/copy_on_write.h"
#include "stoker/dispatch/graph.h"
#include "stoker/dispatch/intercept.h"
#include "stoker/ops/deferred.h"
#include "stoker/ops/gpu_chunked_loss.h"
#include "stoker/ops/linear_routes.h"
#include "stoker/runtime/cuda.h"

namespace stoker::ops {
namespace {

bool defers_heads_on(c10::Device device, at::ScalarType type) {
  const dispatch::ScopeSettings& scope = *dispatch::current_scope();
  if (scope.fp8 || dispatch::is_in_derivative() || c10::InferenceMode::is_enabled() ||
      dispatch::NoInterceptGuard::is_active()) {
    return false;
  }
  // A CUDA graph's replays would not renew the logits.
  return device.is_cpu() ? scope.kernels
                         : scope.cuda_kernels && !runtime::is_capturing(device) &&
                               GpuChunkedLoss::runs_on(device, type);
}

/// Under a GPU's autocast a head is taken before its weight is cast, and nothing else is.
template <c10::DispatchKey Key>
struct BeforeGpuAutocast {
  static constexpr c10::DispatchKey kKey = Key;

  static std::optional<at::ScalarType> type_in(const dispatch::ScopeSettings& /*scope*/) {
    return std::nullopt;
  }
};

Routed<at::Tensor> no_other_layer(at::ScalarType /*type*/, const at::Tensor& /*input*/,
                                  const at::Tensor& /*weight*/, const Optional& /*bias*/) {
  return kNothingToDo;
}

const LinearRoutes<BeforeGpuAutocast<c10::DispatchKey::AutocastCUDA>, &no_other_layer> kHeadsOnCuda;
const LinearRoutes<BeforeGpuAutocast<c10::DispatchKey::AutocastPrivateUse1>, &no_other_layer>
    kHeadsOnSpareDevice;

}  // namespace

/// Narrower layers make less than four times their input, and small results cost nothing to store.
/// A GPU copies the weight, which pays only for enough rows, and must spare the widest MLPs that.
bool may_be_head(int64_t rows, int64_t features, int64_t classes, bool is_on_cpu) {
  return classes >= 1024 && classes > 4 * features && rows * classes >= int64_t{1} << 19 &&
         (is_on_cpu || (classes > 8 * features && 2 * rows >= features));
}

Routed<at::Tensor> deferred_linear(const at::Tensor& input, const at::Tensor& matrix,
                                   bool is_weight, const at::Tensor& bias,
                                   bool is_before_autocast) {
  const auto is_plain = [&](const at::Tensor& operand) {
    return (is_plain_cpu(operand) || runtime::is_plain_gpu(operand)) &&
           !dispatch::is_intercepted(operand) && !operand.is_inference() &&
           operand.device() == input.device() &&
           (is_before_autocast || operand.dtype() == input.dtype()) &&
           (operand.scalar_type() == at::kFloat || is_half(operand));
  };
  if (!is_plain(input) || !is_plain(matrix) || input.dim() < 2 || matrix.dim() != 2) {
    return kNothingToDo;
  }
  const int64_t features = matrix.size(is_weight ? 1 : 0);
  const int64_t classes = matrix.size(is_weight ? 0 : 1);
  if (features == 0 || input.size(-1) != features ||
      !may_be_head(input.numel() / features, features, classes, input.is_cpu()) ||
      (bias.defined() && (!is_plain(bias) || bias.sizes() != at::IntArrayRef{classes}))) {
    return kNothingToDo;
  }
  const at::ScalarType type =
      (is_before_autocast ? dispatch::autocast_type(input.device().type()) : std::nullopt)
          .value_or(input.scalar_type());
  if (!defers_heads_on(input.device(), type)) return kNothingToDo;

  dispatch::make_shareable(matrix);
  const at::Tensor weight = is_weight ? matrix : matrix.t();
  const at::Tensor rows = as_rows(input);
  const at::Tensor rounded = rows.scalar_type() == type ? rows : rows.detach().to(type);
  const Head head{rounded, weight, bias};
  c10::DimVector shape(input.sizes());
  shape.back() = classes;
  const at::Tensor memory = unfilled(shape, c10::contiguous_strides(shape), rounded.options());
  LogitMap map{.group = DeferredGroup::of(head, memory),
               .classes = classes,
               .rows = std::vector<int64_t>(rows.size(0)),
               .has_bias = bias.defined()};
  std::iota(map.rows.begin(), map.rows.end(), 0);
  at::Tensor logits =
      with_linear_history(deferred(memory, std::move(map)), rows, rounded, weight, bias);
  note_history(logits);
  if (head.has_kernel()) return logits;
  return ByTorch{std::move(logits), nullptr};
}

}  // namespace stoker::ops
