#include "stoker/optim/update.h"

#include <ATen/ops/_foreach_mul.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <cmath>
#include <unordered_set>

#include "stoker/optim/fused_update.h"
#include "stoker/optim/norm.h"

namespace stoker::optim {
namespace {

/// The parameters that have a gradient, each once.
std::vector<at::Tensor> with_gradients(std::span<const at::Tensor> parameters) {
  std::vector<at::Tensor> found;
  std::unordered_set<const c10::TensorImpl*> seen(parameters.size());
  for (const at::Tensor& parameter : parameters) {
    if (parameter.grad().defined() && seen.insert(parameter.unsafeGetTensorImpl()).second) {
      found.push_back(parameter);
    }
  }
  return found;
}

std::string method_of(Fallbacks fallbacks, size_t count) {
  if (fallbacks.to_plain_ops > 0) {
    return c10::str("with ", fallbacks.to_plain_ops, " of ", count,
                    " tensors on torch's ops, for their device, type or layout");
  }
  return fallbacks.to_fused_ops > 0 ? "by torch's fused op" : "fused";
}

/// Why the optimizer must run its own step, or nothing if the fused update has stood in for it.
std::optional<std::string> try_fused(Optimizer& optimizer, double scale,
                                     const AverageUpdate& averaging, UpdateResult& result) {
  auto offered = optimizer.param_states();
  if (auto* refusal = std::get_if<NotAdopted>(&offered)) return std::move(refusal->reason);
  auto& params = std::get<std::vector<ParamState>>(offered);
  if (auto reason = reason_for_own_step(params)) return reason;
  result.method = method_of(fused_update(params, scale, averaging), params.size());
  optimizer.store(params);
  return std::nullopt;
}

void own_step(Optimizer& optimizer, std::span<const at::Tensor> parameters, double scale,
              const AverageUpdate& averaging) {
  if (scale != 1) {
    const c10::NoGradGuard no_grad;
    std::vector<at::Tensor> gradients;
    for (const at::Tensor& parameter : parameters) {
      // Unscaled in 16 bits, a gradient may vanish. Stoker's optimizers take a wider one.
      if (optimizer.is_stokers()) parameter.mutable_grad() = widened(parameter.grad());
      gradients.push_back(parameter.grad());
    }
    if (!gradients.empty()) at::_foreach_mul_(gradients, scale);
  }
  optimizer.step();
  fused_update({}, 1, averaging);
}

}  // namespace

UpdateResult update(Optimizer& optimizer, std::span<const at::Tensor> parameters,
                    const UpdateSettings& settings) {
  const std::vector<at::Tensor> live = with_gradients(parameters);
  std::vector<at::Tensor> gradients;
  gradients.reserve(live.size());
  for (const at::Tensor& parameter : live) gradients.push_back(parameter.grad());

  const double norm = settings.norm ? settings.norm(live) : global_norm(gradients);
  UpdateResult result{.grad_norm = norm * settings.gradient_scale, .gradients = gradients.size()};
  if (!std::isfinite(result.grad_norm)) {
    const auto culprit = std::ranges::find_if(live, [](const at::Tensor& parameter) {
      return !std::isfinite(global_norm({&parameter.grad(), 1}));
    });
    result.not_finite = culprit == live.end() ? parameters.front() : *culprit;
    return result;
  }

  const double scale =
      settings.gradient_scale * kernels::clip_factor(result.grad_norm, settings.max_grad_norm);
  const AverageUpdate averaging = AverageUpdate::of(settings.ema);
  const std::optional<std::string> obstacle =
      settings.fused ? try_fused(optimizer, scale, averaging, result) : "fused_optimizer is off";
  if (obstacle) {
    own_step(optimizer, live, scale, averaging);
    result.method = "by its own step() as " + *obstacle;
    result.rounds_to_nearest =
        !optimizer.is_stokers() &&
        std::ranges::any_of(live, [](const at::Tensor& weight) { return is_half(weight); });
  }
  if (settings.ema) settings.ema->count_update();
  return result;
}

}  // namespace stoker::optim
