#include "stoker/ops/recurrent_layer.h"

#include <ATen/ops/gru_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/lstm_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>
#include <torch/csrc/autograd/autograd.h>

#include "stoker/ops/backward.h"
#include "stoker/ops/matmul.h"
#include "stoker/ops/route.h"

namespace stoker::ops {
namespace {

using kernels::Cell;

enum RecurrentWeight : std::uint8_t { kInputWeight, kStateWeight, kInputBias, kStateBias };

size_t place_of(const RecurrentLayer& layer, int64_t direction, RecurrentWeight weight) {
  return 1 + layer.states() + direction * layer.weights_per_direction() + weight;
}

/// The row at which each sequence starts, in one direction.
at::Tensor first_rows(const kernels::Sequences& sequences, int64_t direction) {
  std::vector<int64_t> rows(sequences.rows_at(0));
  int64_t step = direction == 0 ? 0 : sequences.steps() - 1;
  for (int64_t sequence = 0; sequence < std::ssize(rows); ++sequence) {
    while (sequence >= sequences.rows_at(step)) --step;
    rows[sequence] = sequences.starts[step] + sequence;
  }
  return at::tensor(rows, at::kLong);
}

/// The same layer on torch's ops.
variable_list layer_by_torch(const RecurrentLayer& layer, at::TensorList operands) {
  namespace torchs = at::compositeimplicitautograd;
  const at::Tensor sizes = at::tensor(layer.starts, at::kLong).diff();
  const at::TensorList weights = operands.slice(1 + layer.states());
  if (layer.cell == Cell::gru) {
    auto [output, hidden] = torchs::gru(operands[0], sizes, operands[1], weights, layer.has_biases,
                                        1, 0, true, layer.directions == 2);
    return {output, hidden};
  }
  auto [output, hidden, cell] = torchs::lstm(operands[0], sizes, operands.slice(1, 2), weights,
                                             layer.has_biases, 1, 0, true, layer.directions == 2);
  return {output, hidden, cell};
}

/// For a backward pass that is itself differentiated or batched.
variable_list layer_gradients_by_torch(AutogradContext* context, const RecurrentLayer& layer,
                                       variable_list operands, const variable_list& upstream) {
  const bool is_differentiated = c10::GradMode::is_enabled();
  const c10::AutoGradMode recording(true);
  variable_list wanted;
  for (size_t i = 0; i < operands.size(); ++i) {
    // An alias stops the gradient there, though one operand may have been made from another.
    operands[i] = as_input(operands[i], static_cast<int>(i)).alias();
    if (context->needs_input_grad(i)) wanted.push_back(operands[i]);
  }
  const variable_list all_results = layer_by_torch(layer, operands);
  variable_list results;
  variable_list seeds;
  for (size_t i = 0; i < upstream.size(); ++i) {
    if (!upstream[i].defined()) continue;
    results.push_back(all_results[i]);
    seeds.push_back(upstream[i]);
  }
  const variable_list found = torch::autograd::grad(results, wanted, seeds, is_differentiated,
                                                    is_differentiated, /*allow_unused=*/true);
  variable_list gradients(operands.size());
  for (size_t i = 0, next = 0; i < operands.size(); ++i) {
    if (context->needs_input_grad(i)) gradients[i] = found[next++];
  }
  return gradients;
}

at::Tensor new_matmul(Isa isa, const at::Tensor& a, const at::Tensor& b,
                      const at::Tensor& bias = {}) {
  at::Tensor c = new_floats({a.size(0), b.size(1)});
  matmul_into(isa, c, a, b, 1, bias);
  return c;
}

/// A layer with the builds that run it.
struct LayerRunner {
  /// Each direction keeps its gates, previous states and memory for backward.
  static constexpr int64_t kKeptPerDirection = 3;

  variable_list forward(at::TensorList operands, variable_list& kept) const;
  variable_list backward(at::TensorList operands, at::TensorList kept, at::TensorList upstream,
                         c10::function_ref<bool(size_t)> is_wanted) const;

  RecurrentLayer layer;
  Isa isa;
  Isa gemm_isa =
      (is_half(layer.matmul_type) ? low_precision_matmul_isa() : matmul_isa()).value_or(isa);
};

variable_list LayerRunner::forward(at::TensorList operands, variable_list& kept) const {
  const int64_t rows = operands[0].size(0);
  const int64_t hidden = operands[1].size(2);
  const kernels::Sequences sequences{layer.cell, hidden, layer.starts};
  variable_list results{new_floats({rows, layer.directions * hidden})};
  for (int64_t state = 1; state <= layer.states(); ++state) {
    results.push_back(new_floats(operands[state].sizes()));
  }
  const at::Tensor input = operands[0].to(layer.matmul_type);
  std::vector<kernels::Recurrence::Direction> directions;
  for (int64_t d = 0; d < layer.directions; ++d) {
    const auto own = [&](RecurrentWeight weight) {
      return weight < layer.weights_per_direction() ? operands[place_of(layer, d, weight)]
                                                    : at::Tensor();
    };
    const at::Tensor gates = new_matmul(gemm_isa, input, own(kInputWeight).t(), own(kInputBias));
    const at::Tensor firsts = first_rows(sequences, d);
    const at::Tensor previous = new_floats({rows, hidden}).index_copy_(0, firsts, operands[1][d]);
    const at::Tensor memory = new_floats({rows, hidden});
    if (layer.cell == Cell::lstm) memory.index_copy_(0, firsts, operands[2][d]);
    directions.push_back({floats(own(kStateWeight)), floats(own(kStateBias)), mutable_floats(gates),
                          mutable_floats(previous), mutable_floats(memory),
                          mutable_floats(results[1][d]), mutable_floats(results.back()[d])});
    kept.insert(kept.end(), {gates, previous, memory});
  }
  kernels::run(isa, kernels::Recurrence{sequences, directions, mutable_floats(results[0])});
  return results;
}

variable_list LayerRunner::backward(at::TensorList operands, at::TensorList kept,
                                    at::TensorList upstream,
                                    c10::function_ref<bool(size_t)> is_wanted) const {
  const kernels::Sequences sequences{layer.cell, operands[1].size(2), layer.starts};
  variable_list gradients(operands.size());
  for (int64_t state = 1; state <= layer.states(); ++state) {
    gradients[state] = at::zeros(operands[state].sizes(), at::kFloat);
    if (upstream[state].defined()) gradients[state].copy_(upstream[state]);
  }
  variable_list of_input_share;
  variable_list of_state_share;
  std::vector<kernels::RecurrenceBackward::Direction> directions;
  for (int64_t d = 0; d < layer.directions; ++d) {
    const at::TensorList own = kept.slice(d * kKeptPerDirection);
    of_input_share.push_back(new_like(own[0]));
    of_state_share.push_back(layer.cell == Cell::lstm ? of_input_share[d] : new_like(own[0]));
    directions.push_back({floats(operands[place_of(layer, d, kStateWeight)]), floats(own[0]),
                          floats(own[1]), floats(own[2]), mutable_floats(gradients[1][d]),
                          mutable_floats(gradients[layer.states()][d]),
                          mutable_floats(of_input_share[d]), mutable_floats(of_state_share[d])});
  }
  const at::Tensor of_output = upstream[0].defined() ? upstream[0].contiguous() : at::Tensor();
  kernels::run(isa, kernels::RecurrenceBackward{sequences, directions, floats(of_output)});

  if (is_wanted(0)) gradients[0] = new_floats(operands[0].sizes());
  if (!is_wanted(1)) gradients[1].reset();
  for (int64_t d = 0; d < layer.directions; ++d) {
    const auto place = [&](RecurrentWeight weight) { return place_of(layer, d, weight); };
    const auto if_wanted = [&](RecurrentWeight weight, const auto& make) {
      if (is_wanted(place(weight))) gradients[place(weight)] = make();
    };
    const at::Tensor input_factor = of_input_share[d].to(layer.matmul_type);
    const at::Tensor state_factor =
        layer.cell == Cell::lstm ? input_factor : of_state_share[d].to(layer.matmul_type);
    if (is_wanted(0)) {
      matmul_into(gemm_isa, gradients[0], input_factor, operands[place(kInputWeight)], 1, {},
                  /*accumulate=*/d > 0);
    }
    if (is_wanted(1)) {
      matmul_into(gemm_isa, gradients[1][d],
                  of_state_share[d].index_select(0, first_rows(sequences, d)),
                  operands[place(kStateWeight)], 1, {}, /*accumulate=*/true);
    }
    const at::Tensor& previous = kept[d * kKeptPerDirection + 1];
    if_wanted(kInputWeight, [&] { return new_matmul(gemm_isa, input_factor.t(), operands[0]); });
    if_wanted(kStateWeight, [&] { return new_matmul(gemm_isa, state_factor.t(), previous); });
    if (!layer.has_biases) continue;
    if_wanted(kInputBias, [&] { return of_input_share[d].sum(0); });
    if_wanted(kStateBias, [&] {
      const at::Tensor& same = gradients[place(kInputBias)];
      return layer.cell == Cell::lstm && same.defined() ? same.clone() : of_state_share[d].sum(0);
    });
  }
  return gradients;
}

struct Recurrent : torch::autograd::Function<Recurrent> {
  static variable_list forward(AutogradContext* context, at::TensorList operands,
                               const LayerRunner& runner) {
    variable_list saved = operands.vec();
    // torch may save no input of a frozen layer, and saves a copy under autocast. It then lets the
    // user change the input in place.
    if (runner.layer.is_autocast ||
        !operands[place_of(runner.layer, 0, kInputWeight)].requires_grad())
      saved[0] = snapshot(operands[0]);
    variable_list results = runner.forward(operands, saved);
    context->save_for_backward(std::move(saved));
    context->set_materialize_grads(false);
    SavedInfo<LayerRunner>::write(context, runner);
    return results;
  }

  static variable_list backward(AutogradContext* context, const variable_list& upstream) {
    const LayerRunner& runner = SavedInfo<LayerRunner>::read(context);
    const variable_list saved = context->get_saved_variables();
    const size_t count = saved.size() - runner.layer.directions * LayerRunner::kKeptPerDirection;
    const at::TensorList operands = at::TensorList(saved).slice(0, count);
    const bool is_unusual = std::ranges::any_of(upstream, [](const at::Tensor& gradient) {
      return gradient.defined() && needs_torch_ops(gradient);
    });
    variable_list gradients =
        is_unusual ? layer_gradients_by_torch(context, runner.layer, operands.vec(), upstream)
                   : runner.backward(operands, at::TensorList(saved).slice(count), upstream,
                                     [&](size_t i) { return context->needs_input_grad(i); });
    gradients.emplace_back();
    return gradients;
  }
};

/// The input's gradient is held to a central difference of torch's forward pass in fp64.
bool cell_agrees(Isa isa, Cell cell) {
  constexpr int64_t kHidden = 19;
  const int64_t width = kernels::gates_of(cell) * kHidden;
  const LayerRunner runner{{cell, 1, true, {0, 3, 5}}, isa};
  variable_list operands;
  variable_list wide;
  const auto add = [&](at::IntArrayRef shape) {
    operands.push_back(runtime::sample(shape, static_cast<int>(operands.size())));
    wide.push_back(operands.back().to(at::kDouble));
  };
  add({5, 3});
  for (int64_t state = 0; state < runner.layer.states(); ++state) add({1, 3, kHidden});
  add({width, 3});
  add({width, kHidden});
  add({width});
  add({width});

  const at::Tensor upstream = runtime::sample({5, kHidden}, 8);
  const at::Tensor way = runtime::sample({5, 3}, 9);
  variable_list kept;
  const at::Tensor output = runner.forward(operands, kept)[0];
  const at::Tensor gradient =
      runner.backward(operands, kept, {upstream, {}, {}}, [](size_t i) { return i == 0; })[0];
  const auto torchs_at = [&](double distance) {
    wide[0] = operands[0].to(at::kDouble).add(way, distance);
    return layer_by_torch(runner.layer, wide)[0];
  };
  const at::Tensor slope = torchs_at(1e-5).sub(torchs_at(-1e-5)).mul(upstream).sum().div(2e-5);
  return runtime::nearly_equal(output, torchs_at(0).to(at::kFloat)) &&
         std::abs(gradient.mul(way).sum().item<double>() - slope.item<double>()) < 1e-4;
}

bool recurrence_agrees(Isa isa) {
  return cell_agrees(isa, Cell::lstm) && cell_agrees(isa, Cell::gru);
}

constinit const runtime::KernelChoice kRecurrenceChoice("recurrence", &recurrence_agrees,
                                                        Isa::avx2);

}  // namespace

std::optional<Isa> recurrence_isa() {
  return matmul_isa() ? kRecurrenceChoice.get() : std::nullopt;
}

std::vector<at::Tensor> run_recurrent_layer(Isa isa, const RecurrentLayer& layer,
                                            at::TensorList operands) {
  return Recurrent::apply(operands, LayerRunner{layer, isa});
}

}  // namespace stoker::ops
