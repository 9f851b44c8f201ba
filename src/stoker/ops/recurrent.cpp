// `nn.LSTM` and `nn.GRU`: which calls are taken, and the stack of layers.

#include <ATen/Context.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/gru.h>
#include <ATen/ops/lstm.h>
#include <ATen/ops/mkldnn_rnn_layer.h>
#include <torch/version.h>

#include "stoker/dispatch/autocast.h"
#include "stoker/ops/recurrent_layer.h"
#include "stoker/ops/route.h"
#include "stoker/runtime/kernel_choice.h"

namespace stoker::ops {
namespace {

using kernels::Cell;
using OutputAndState = std::tuple<at::Tensor, at::Tensor>;

struct RecurrentCall {
  Cell cell;
  at::Tensor input;
  at::Tensor batch_sizes;  ///< Undefined unless the input is packed.
  at::TensorList states;
  at::TensorList weights;
  bool has_biases;
  int64_t layers;
  double dropout;
  bool train;
  bool is_bidirectional;
  bool is_batch_first = false;
};

/// The first row of each step and then their number, or nothing if the input is malformed.
std::vector<int64_t> step_starts(const RecurrentCall& call) {
  std::vector<int64_t> starts{0};
  if (!call.batch_sizes.defined()) {
    if (call.input.dim() != 3) return {};
    const int64_t batch = call.input.size(call.is_batch_first ? 0 : 1);
    while (std::ssize(starts) <= call.input.size(call.is_batch_first ? 1 : 0)) {
      starts.push_back(starts.back() + batch);
    }
    return starts;
  }
  if (call.input.dim() != 2 || !is_plain_cpu(call.batch_sizes) || call.batch_sizes.dim() != 1 ||
      call.batch_sizes.scalar_type() != at::kLong) {
    return {};
  }
  const auto sizes = call.batch_sizes.accessor<const int64_t, 1>();
  for (int64_t step = 0; step < sizes.size(0); ++step) {
    if (sizes[step] <= 0 || (step > 0 && sizes[step] > sizes[step - 1])) return {};
    starts.push_back(starts.back() + sizes[step]);
  }
  return starts.back() == call.input.size(0) ? starts : std::vector<int64_t>();
}

bool shapes_fit(const RecurrentCall& call, const RecurrentLayer& layer) {
  const int64_t runs = call.layers * layer.directions;
  if (call.input.numel() == 0 || layer.starts.empty() || runs <= 0 ||
      std::ssize(call.states) != layer.states() || call.states[0].dim() != 3 ||
      std::ssize(call.weights) != runs * layer.weights_per_direction()) {
    return false;
  }
  const int64_t hidden = call.states[0].size(2);
  const int64_t width = kernels::gates_of(call.cell) * hidden;
  const auto has_shape = [](const at::Tensor& tensor, at::IntArrayRef shape) {
    return tensor.sizes() == shape;
  };
  bool fits = hidden > 0;
  for (const at::Tensor& state : call.states)
    fits &= has_shape(state, {runs, layer.starts[1], hidden});
  for (int64_t run = 0; run < runs; ++run) {
    const at::Tensor* own = &call.weights[run * layer.weights_per_direction()];
    const int64_t inputs = run < layer.directions ? call.input.size(-1) : layer.directions * hidden;
    fits &= has_shape(own[0], {width, inputs}) && has_shape(own[1], {width, hidden}) &&
            (!call.has_biases || (has_shape(own[2], {width}) && has_shape(own[3], {width})));
  }
  return fits;
}

bool all_operands(const RecurrentCall& call, const auto& test) {
  return test(call.input) && std::ranges::all_of(call.states, test) &&
         std::ranges::all_of(call.weights, test);
}

Three run_layers(Isa isa, const RecurrentCall& call, const RecurrentLayer& layer) {
  const at::Tensor by_steps = call.is_batch_first ? call.input.transpose(0, 1) : call.input;
  at::Tensor rows = widened(by_steps).flatten(0, -2);
  const int64_t weights = layer.directions * layer.weights_per_direction();
  std::array<std::vector<at::Tensor>, 2> last_states;
  for (int64_t number = 0; number < call.layers; ++number) {
    if (number > 0) rows = at::dropout(rows, call.dropout, call.train);
    std::vector<at::Tensor> operands{rows};
    for (const at::Tensor& state : call.states) {
      operands.push_back(widened(state.narrow(0, number * layer.directions, layer.directions)));
    }
    for (const at::Tensor& weight : call.weights.slice(number * weights, weights)) {
      operands.push_back(widened(weight).contiguous());
    }
    const std::vector<at::Tensor> results = run_recurrent_layer(isa, layer, operands);
    rows = results[0];
    for (int64_t s = 0; s < layer.states(); ++s) last_states[s].push_back(results[1 + s]);
  }
  at::Tensor output =
      call.batch_sizes.defined() ? rows : rows.unflatten(0, by_steps.sizes().slice(0, 2));
  return {call.is_batch_first ? output.transpose(0, 1) : output, at::cat(last_states[0]),
          call.cell == Cell::lstm ? at::cat(last_states[1]) : at::Tensor()};
}

/// The type of torch's results when autocast has this type.
at::ScalarType autocast_result_type(at::ScalarType autocast, const RecurrentCall& call,
                                    const RecurrentLayer& layer) {
  const at::ScalarType of_loop = c10::promoteTypes(autocast, call.states.back().scalar_type());
  if (call.cell == Cell::gru) return of_loop;
  const bool is_packed = call.batch_sizes.defined();
  // oneDNN's LSTM rounds all of its results. torch gives it packed sequences of one length too.
  const bool is_as_padded = (TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 14) &&
                            layer.starts.back() == layer.starts[1] * (std::ssize(layer.starts) - 1);
  if (is_half(layer.matmul_type) && (!is_packed || is_as_padded) &&
      call.input.scalar_type() != at::kHalf && at::globalContext().userEnabledMkldnn()) {
    return autocast;
  }
  return is_packed ? of_loop : at::kFloat;  // As in kLstmInFp32, where oneDNN lacks the type.
}

Routed<Three> recurrent(const RecurrentCall& call) {
  const std::optional<at::ScalarType> autocast = dispatch::autocast_type(at::kCPU);
  const auto is_usual = [&](const at::Tensor& operand) {
    return is_plain_float_or_half(operand) && (autocast || operand.dtype() == call.input.dtype());
  };
  if (!all_operands(call, is_usual)) return kUnusualTensor;
  if (!all_operands(call,
                    [](const at::Tensor& tensor) { return !dispatch::has_tangent(tensor); })) {
    return Declined{"under forward-mode AD"};
  }
  const bool in_bf16 =
      autocast.value_or(call.input.scalar_type()) == at::kBFloat16 && has_bf16(runtime::tile_isa());
  const RecurrentLayer layer{
      call.cell,         call.is_bidirectional ? 2 : 1,        call.has_biases,
      step_starts(call), in_bf16 ? at::kBFloat16 : at::kFloat, autocast.has_value()};
  if (!shapes_fit(call, layer)) return Declined{"a projection, or an empty or unusual shape"};
  if (call.cell == Cell::gru && layer.starts.back() == 1) return Declined{"a single row"};
  const dispatch::Autocast off(at::kCPU, std::nullopt);
  const std::optional<Isa> isa = recurrence_isa();
  if (!isa) return kNoKernel;
  const at::ScalarType type =
      autocast ? autocast_result_type(*autocast, call, layer) : call.input.scalar_type();
  const auto [output, hidden, cell] = run_layers(*isa, call, layer);
  return Three{output.to(type), hidden.to(type), cell.defined() ? cell.to(type) : cell};
}

Routed<OutputAndState> without_cell(Routed<Three> routed) {
  if (const auto* declined = std::get_if<Declined>(&routed)) return *declined;
  auto& [output, hidden, cell] = std::get<Three>(routed);
  return OutputAndState{std::move(output), std::move(hidden)};
}

constexpr auto kPaddedLstm = [](const at::Tensor& input, at::TensorList states, auto... rest) {
  return recurrent({Cell::lstm, input, {}, states, rest...});
};
constexpr auto kPackedLstm = [](const auto&... arguments) {
  return recurrent({Cell::lstm, arguments...});
};
constexpr auto kPaddedGru = [](const at::Tensor& input, const at::Tensor& state, auto... rest) {
  return without_cell(recurrent({Cell::gru, input, {}, state, rest...}));
};
constexpr auto kPackedGru = [](const auto&... arguments) {
  return without_cell(recurrent({Cell::gru, arguments...}));
};

/// Export has forms of these ops in Python, which keep sizes symbolic.
template <class Op, auto Ours>
using RecurrentRoute = Route<Op, Ours, dispatch::kTorchsOwn<Op>>;

const RecurrentRoute<at::_ops::lstm_input, kPaddedLstm> kPaddedLstmRoute;
const RecurrentRoute<at::_ops::lstm_data, kPackedLstm> kPackedLstmRoute;
const RecurrentRoute<at::_ops::gru_input, kPaddedGru> kPaddedGruRoute;
const RecurrentRoute<at::_ops::gru_data, kPackedGru> kPackedGruRoute;

using OneDnnLstm = at::_ops::mkldnn_rnn_layer;
using OneDnnLstmResults = std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor>;

template <class Argument>
Argument widened_argument(const Argument& argument) {
  if constexpr (std::is_same_v<Argument, at::Tensor>) return widened(argument);
  return argument;
}

/// Under autocast, torch hands an LSTM to oneDNN in 16 bits even where oneDNN has no such kernel
/// and throws. It runs in fp32 then.
constexpr auto kLstmInFp32 = [](at::ScalarType type,
                                const auto&... arguments) -> Routed<OneDnnLstmResults> {
  if (type == at::kBFloat16 && runtime::is_native_in_torch(type)) return kNothingToDo;
  return ByTorch{OneDnnLstm::call(widened_argument(arguments)...),
                 "in fp32, as oneDNN lacks the type here"};
};

/// With Stoker's kernels off too.
struct InAnyScope : BeforeAutocast {
  static std::optional<at::ScalarType> type_in(const dispatch::ScopeSettings& /*scope*/) {
    return dispatch::autocast_type(at::kCPU);
  }
};

const FrontRoute<OneDnnLstm, InAnyScope, kLstmInFp32> kOneDnnLstmRoute;

}  // namespace
}  // namespace stoker::ops
