#include "stoker/optim/param_state.h"

#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>
#include <c10/util/accumulate.h>

#include <algorithm>

#include "stoker/kernels/low_precision_state.h"
#include "stoker/optim/low_precision_state.h"
#include "stoker/runtime/table_gradients.h"

namespace stoker::optim {
namespace {

constexpr int64_t kSmallestPacked = 4096;

Algorithm algorithm_for(const at::Tensor& parameter, const Algorithm& group) {
  const auto* muon = std::get_if<rules::Muon>(&group);
  const std::optional<rules::AdamW> delegate = muon ? muon->delegate_for(parameter) : std::nullopt;
  return delegate ? *delegate : group;
}

const rules::StateNames& possible_names(const Algorithm& algorithm) {
  return *std::visit([](const auto& rule) { return &rule.kStateNames; }, algorithm);
}

bool keeps(const ParamState& param, int state) {
  if (!possible_names(param.algorithm)[state]) return false;
  return std::visit(
      [&]<class Rule>(const Rule& rule) -> bool {
        if constexpr (Elementwise<Rule>) {
          return rule.keeps(state);
        } else {
          return rule.state_shape(state, param.parameter.sizes()).has_value();
        }
      },
      param.algorithm);
}

std::optional<rules::Shape> shape_of(const ParamState& param, int state) {
  if (!keeps(param, state)) return std::nullopt;
  return std::visit(
      [&]<class Rule>(const Rule& rule) -> std::optional<rules::Shape> {
        if constexpr (Elementwise<Rule>) {
          return param.parameter.sizes().vec();
        } else {
          return rule.state_shape(state, param.parameter.sizes());
        }
      },
      param.algorithm);
}

std::array<int64_t, 2> packed_shape(const at::Tensor& parameter) {
  return {kernels::divide_up(parameter.numel(), kernels::kPackedBlock), kernels::kPackedBytes};
}

at::ScalarType state_type(const ParamState& param) {
  const at::ScalarType type = param.parameter.scalar_type();
  return is_half(type) && !param.is_torchs ? at::kFloat : type;
}

at::Tensor prepared(const ParamState& param, int index, at::IntArrayRef shape) {
  const at::Tensor& weight = param.parameter;
  at::Tensor state = param.state[index];
  const bool is_signed = index == 0;
  if (state.defined() && state.device() != weight.device()) state = state.to(weight.device());
  if (param.packs_state()) {
    if (!state.defined()) return at::zeros(packed_shape(weight), weight.options().dtype(at::kByte));
    return is_packed(state) ? state.contiguous() : pack(state.to(at::kFloat), is_signed, /*key=*/0);
  }
  if (is_packed(state)) state = unpack(state, is_signed, shape);

  const at::TensorOptions options = weight.options().dtype(state_type(param));
  if (shape != weight.sizes())
    return state.defined() ? state.to(options) : at::zeros(shape, options);
  if (!state.defined()) {
    // Rows that never get a gradient then take no memory, and are read from the cache.
    const bool is_table = is_plain_float(weight) && weight.is_contiguous() &&
                          runtime::TableGradients::live_blocks(weight.grad());
    return is_table ? runtime::untouched_zeros(shape) : at::zeros_like(weight, options);
  }
  const bool fits = state.dtype() == options.dtype() &&
                    (same_layout(state, weight) || !weight.is_non_overlapping_and_dense());
  return fits ? state : at::empty_like(weight, options).copy_(state);
}

}  // namespace

ParamState::ParamState(at::Tensor parameter, const Algorithm& group, bool is_torchs)
    : parameter(std::move(parameter)),
      algorithm(algorithm_for(this->parameter, group)),
      is_torchs(is_torchs) {}

rules::StateNames ParamState::state_names() const {
  rules::StateNames names = possible_names(algorithm);
  for (int i = 0; i < rules::kMaxStates; ++i) {
    if (!keeps(*this, i)) names[i] = nullptr;
  }
  return names;
}

bool ParamState::counts_steps() const {
  return is_half(parameter) ||
         std::visit([](const auto& rule) { return rule.kCountsSteps; }, algorithm);
}

bool ParamState::is_elementwise() const {
  return std::visit([]<class Rule>(const Rule&) { return Elementwise<Rule>; }, algorithm);
}

bool ParamState::packs_state() const {
  const auto* adam = std::get_if<rules::AdamW>(&algorithm);
  return adam && adam->state_bits == 8 && !is_torchs && parameter.numel() >= kSmallestPacked &&
         state_type(*this) == at::kFloat;
}

void ParamState::check_state() const {
  TORCH_CHECK_VALUE(steps >= 0, "the optimizer's state 'step' must be 0 or more, but is ", steps);
  for (int i = 0; i < rules::kMaxStates; ++i) {
    const std::optional<rules::Shape> shape = shape_of(*this, i);
    if (!shape || !state[i].defined()) continue;
    const std::array<int64_t, 2> packed = packed_shape(parameter);
    const at::IntArrayRef wanted = is_packed(state[i]) ? at::IntArrayRef(packed) : *shape;
    TORCH_CHECK_VALUE(state[i].sizes() == wanted, "the optimizer's state '",
                      possible_names(algorithm)[i], "' has shape ", state[i].sizes(),
                      ", but a parameter of shape ", parameter.sizes(), " needs ", wanted,
                      "; it must come from the same model, with its parameters in the same order");
  }
}

void ParamState::load_state(const NamedTensors& saved) {
  const rules::StateNames& possible = possible_names(algorithm);
  for (const auto& [name, tensor] : saved) {
    const auto* found = std::ranges::find_if(
        possible, [&name = name](const char* known) { return known && name == known; });
    TORCH_CHECK_VALUE(found != possible.end(), "the saved state has '", name, "', which ",
                      name_of(algorithm), " does not keep; it must come from the same optimizer");
    state[found - possible.begin()] = tensor;
  }
  const rules::StateNames names = state_names();
  for (int i = 0; i < rules::kMaxStates && !saved.empty(); ++i) {
    TORCH_CHECK_VALUE(!names[i] || state[i].defined(), "the saved state lacks '", names[i],
                      "', which ", name_of(algorithm),
                      " keeps; it must come from the same optimizer");
  }
  check_state();
}

int64_t ParamState::state_bytes() const {
  int64_t bytes = 0;
  for (int i = 0; i < rules::kMaxStates; ++i) {
    const std::optional<rules::Shape> shape = shape_of(*this, i);
    if (!shape) continue;
    const auto width = static_cast<int64_t>(c10::elementSize(state_type(*this)));
    bytes += packs_state() ? c10::multiply_integers(packed_shape(parameter))
                           : c10::multiply_integers(*shape) * width;
  }
  return bytes;
}

void ParamState::prepare_state() {
  is_new = !state[0].defined();
  for (int i = 0; i < rules::kMaxStates; ++i) {
    const std::optional<rules::Shape> shape = shape_of(*this, i);
    state[i] = shape ? prepared(*this, i, *shape) : at::Tensor();
  }
}

}  // namespace stoker::optim
