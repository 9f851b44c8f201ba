#include "stoker/optim/step_by_torch.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/maximum.h>
#include <ATen/ops/view_as_real.h>

#include "stoker/kernels/low_precision_state.h"
#include "stoker/optim/low_precision_state.h"

namespace stoker::optim {
namespace {

struct TensorMath {
  using Real = double;
  using Value = at::Tensor;

  static Value root(const Value& value) { return value.sqrt(); }
  static Value max(const Value& a, const Value& b) { return at::maximum(a, b); }
  static Value sign(const Value& value) { return value.sign(); }
};

/// As in torch, the two parts of a complex number are stepped apart.
at::Tensor as_real(const at::Tensor& tensor) {
  return tensor.is_complex() ? at::view_as_real(tensor.resolve_conj()) : tensor;
}

}  // namespace

void step_by_torch(const ParamState& param, const kernels::Rule& rule, const at::Tensor& gradient,
                   double gradient_scale, int64_t number) {
  const bool is_stateless = std::holds_alternative<rules::Descent>(rule);
  const auto has_state = [&](int i) { return !is_stateless && param.state[i].defined(); };
  at::Tensor weight = widened(as_real(param.parameter));
  std::array<at::Tensor, rules::kMaxStates> state;
  for (int i = 0; i < rules::kMaxStates; ++i) {
    if (!has_state(i)) continue;
    state[i] = is_packed(param.state[i]) ? unpack(param.state[i], i == 0, weight.sizes())
                                         : widened(as_real(param.state[i]));
  }

  const at::Tensor scaled = as_real(gradient).to(weight.scalar_type()) * gradient_scale;
  std::visit(
      [&](const auto& any) {
        any.template step<TensorMath>(param.step_count())(weight, scaled, state.data());
      },
      rule);

  const auto key = [&](int array) { return kernels::noise_key(param.steps, number, array); };
  for (int i = 0; i < rules::kMaxStates; ++i) {
    if (!has_state(i)) continue;
    store_rounded(as_real(param.state[i]),
                  is_packed(param.state[i]) ? pack(state[i], i == 0, key(i + 1)) : state[i],
                  key(i + 1));
  }
  store_rounded(as_real(param.parameter), weight, key(0));
}

}  // namespace stoker::optim
