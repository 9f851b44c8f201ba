#include "stoker/optim/stand_ins.h"

#include <ATen/ops/scalar_tensor.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "stoker/allocator/pool.h"
#include "stoker/dispatch/modes.h"
#include "stoker/dispatch/route_registry.h"
#include "stoker/dispatch/scope.h"
#include "stoker/optim/cuda_update.h"
#include "stoker/optim/fused_update.h"
#include "stoker/optim/norm.h"
#include "stoker/optim/update_kernel.h"
#include "stoker/runtime/table_gradients.h"

namespace stoker::optim {
namespace {

using runtime::TableGradients;

const int kStepRoute = dispatch::add_route(kStepOp, [] {});
const int kClipRoute = dispatch::add_route(kClipOp, [] {});

constexpr const char* kNotDenseFloats =
    "tensors that are not dense fp32 on the CPU or one NVIDIA GPU";

/// Null outside a scope with kernels, and where a tracer or a mode must see torch's own ops.
const dispatch::ScopeSettings* scope_to_stand_in() {
  const dispatch::ScopeSettings* scope = dispatch::current_scope();
  return scope && scope->kernels && !dispatch::is_under_mode() ? scope : nullptr;
}

/// Returns whether the call is taken, which it is unless there is a reason to decline it.
bool takes_call(int route, const char* reason) {
  const dispatch::ScopeSettings* scope = scope_to_stand_in();
  if (scope && scope->tally) {
    reason ? scope->tally->count_declined(route, reason) : scope->tally->count_taken(route);
  }
  return scope && !reason;
}

/// torch rounds 16-bit weights in a way of its own, which a program's results depend on.
bool is_dense_float(const at::Tensor& tensor) {
  return tensor.defined() && tensor.scalar_type() == at::kFloat && suits_kernel(tensor);
}

bool are_dense_floats_of_one_device(std::span<const at::Tensor> tensors) {
  return std::ranges::all_of(tensors, [&](const at::Tensor& tensor) {
    return is_dense_float(tensor) && tensor.device() == tensors.front().device();
  });
}

const char* why_own_step(std::span<const ParamState> params) {
  for (const ParamState& param : params) {
    const at::Tensor& weight = param.parameter;
    if (!is_dense_float(weight) || !is_dense_float(weight.grad())) return kNotDenseFloats;
    for (const at::Tensor& state : param.state) {
      if (!state.defined()) continue;
      if (!is_dense_float(state) || state.device() != weight.device()) return kNotDenseFloats;
      if (state.sizes() == weight.sizes() && !same_layout(state, weight))
        return "state in another layout than its weight";
    }
  }
  return reason_for_own_step(params) ? "parameters that share memory" : nullptr;
}

/// torch has written every zero of a table's new state. Untouched, the rows that never get a
/// gradient take no memory, and are read from the cache.
void spare_untouched_rows(const ParamState& param) {
  if (!param.parameter.is_cpu() || param.steps > 0 || !param.counts_steps() ||
      !param.parameter.is_contiguous() || !TableGradients::live_blocks(param.parameter.grad())) {
    return;
  }
  for (const at::Tensor& state : param.state) {
    if (state.defined() && state.storage().unique() &&
        allocator::pool::has_counted(state.const_data_ptr()) && global_norm({&state, 1}) == 0) {
      state.set_data(runtime::untouched_zeros(state.sizes()));
    }
  }
}

}  // namespace

bool try_to_step(std::span<ParamState> params) {
  if (params.empty() || !scope_to_stand_in() || !takes_call(kStepRoute, why_own_step(params)))
    return false;
  std::ranges::for_each(params, spare_untouched_rows);
  fused_update(params, 1);
  TableGradients::of_thread().review();
  return true;
}

void count_own_step(const char* reason) { takes_call(kStepRoute, reason); }

std::optional<at::Tensor> try_norm(std::span<const at::Tensor> gradients) {
  if (gradients.empty() || !scope_to_stand_in()) return std::nullopt;
  if (!are_dense_floats_of_one_device(gradients)) {
    takes_call(kClipRoute, kNotDenseFloats);
    return std::nullopt;
  }
  // torch sums in fp32, and a program may act on the infinity that it then gets.
  if (!gradients.front().is_cpu()) {
    takes_call(kClipRoute, nullptr);
    return norm_in(grad_norm_on_cuda(gradients)).square().to(at::kFloat).sqrt_();
  }
  const double norm = global_norm(gradients);
  const bool fits = norm * norm < std::numeric_limits<float>::max();
  takes_call(kClipRoute, fits ? nullptr : "a norm that is not finite in fp32");
  return fits ? std::optional(at::scalar_tensor(norm, at::kFloat)) : std::nullopt;
}

bool try_to_clip(std::span<const at::Tensor> gradients, const at::Tensor& norm, double max_norm) {
  if (gradients.empty() || !scope_to_stand_in() || !are_dense_floats_of_one_device(gradients) ||
      norm.numel() != 1 || norm.device() != gradients.front().device()) {
    return false;
  }
  if (!norm.is_cpu()) {
    if (!is_dense_float(norm)) return false;
    clip_on_cuda(gradients, norm, max_norm);
    return true;
  }
  const double factor = max_norm / (norm.item<double>() + 1e-6);
  if (!std::isfinite(norm.item<double>()) || std::isnan(factor)) return false;
  if (factor >= 1) return true;
  const c10::NoGradGuard no_grad;
  for (const at::Tensor& gradient : gradients)
    TableGradients::scale(gradient, static_cast<float>(factor));
  return true;
}

}  // namespace stoker::optim
