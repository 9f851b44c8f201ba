#include "stoker/distributed/tensor_parallel.h"

#include <ATen/ops/embedding.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/scalar_tensor.h>
#include <c10/util/ScopeExit.h>

#include <unordered_set>

#include "stoker/core/errors.h"
#include "stoker/dispatch/graph.h"
#include "stoker/dispatch/intercept.h"
#include "stoker/distributed/comm/collectives.h"
#include "stoker/distributed/mesh_mode.h"
#include "stoker/memory/forward_snapshot.h"

namespace stoker::distributed {
namespace {

at::Tensor tensor_in(const c10::IValue& value) {
  return value.isTensor() ? value.toTensor() : at::Tensor();
}

bool is_one(const c10::IValue& value) { return value.toScalar().equal(1); }

/// The loss, under null, and the norm of each weight's gradient.
using Norms = std::unordered_map<const c10::TensorImpl*, double>;

Norms norms_of(MeshMode& mode, const memory::TrainState& train_state,
               c10::function_ref<at::Tensor()> loss_of_batch) {
  Norms norms;
  const auto note = [&](const at::Tensor& weight, const at::Tensor& gradient) {
    norms[weight.unsafeGetTensorImpl()] += widened(gradient).norm().item<double>();
  };
  mode.sharded().divert_gradients = [&](const Split& split, const at::Tensor& gradient) {
    note(split.weight, gradient);
  };
  const auto undivert = c10::make_scope_exit([&] { mode.sharded().divert_gradients = nullptr; });
  const auto on_mesh = mode.enter();
  mode.sequence = MeshMode::Sequence::whole;
  const uint64_t first_node = dispatch::next_node();
  const at::Tensor loss = loss_of_batch();
  dispatch::cut_off_older(loss, first_node);
  std::vector<at::Tensor> leaves = dispatch::leaves_of(loss);
  for (const auto& named : train_state.model->parameters()) leaves.push_back(named.second);
  const dispatch::GradientsAside aside(leaves);
  const dispatch::GradientHooks hooks(
      leaves, [](size_t /*leaf*/) { return true; },
      [&](size_t leaf) { note(leaves[leaf], std::exchange(leaves[leaf].mutable_grad(), {})); });
  if (loss.requires_grad()) loss.backward();
  std::unordered_set<const c10::TensorImpl*> weights;
  for (const auto& named : train_state.model->parameters())
    weights.insert(named.second.unsafeGetTensorImpl());
  std::erase_if(norms, [&](const auto& entry) { return !weights.contains(entry.first); });
  norms[nullptr] = loss.item<double>();
  return norms;
}

bool are_near(const Norms& expected, Norms found, double tolerance) {
  double largest = 0;
  for (const auto& [weight, norm] : expected) largest = std::max(largest, weight ? norm : 0);
  // Some gradients are zero but for rounding, as that of a key's bias is.
  return std::ranges::all_of(expected, [&](const auto& entry) {
    return std::abs(found[entry.first] - entry.second) <=
           tolerance * (std::abs(entry.second) + largest * 1e-3);
  });
}

}  // namespace

int64_t TensorParallel::split_dim(const at::Tensor& weight) const {
  const int64_t dim = find_(weight)->spec.dim_of(Axis::tp).value_or(0);
  return weight.dim() == 2 && weight.stride(0) < weight.stride(1) ? 1 - dim : dim;
}

at::Tensor TensorParallel::whole(const at::Tensor& tensor) const {
  return find_(tensor) ? all_gather_from_tp(tensor, split_dim(tensor), group_) : tensor;
}

std::optional<at::Tensor> TensorParallel::run(std::string_view op,
                                              std::span<c10::IValue> arguments) {
  const auto at = [&](size_t i) { return tensor_in(arguments[i]); };
  const auto is_matrix = [&](size_t i) { return find_(at(i)) && at(i).dim() == 2; };
  if (op == "aten::t" || op == "aten::numpy_T" || op == "aten::detach") return std::nullopt;
  if (op == "aten::linear" && is_matrix(1)) return linear(whole(at(0)), at(1), at(2));
  if ((op == "aten::matmul" || op == "aten::mm") && arguments.size() == 2 && is_matrix(1)) {
    return linear(whole(at(0)), at(1).t(), {});
  }
  if (op == "aten::addmm" && arguments.size() == 5 && is_matrix(2) && at(0).dim() == 1 &&
      is_one(arguments[3]) && is_one(arguments[4])) {
    return linear(whole(at(1)), at(2).t(), at(0));
  }
  if (op == "aten::embedding" && is_matrix(0)) return embedding(arguments);
  // A bias that is added by itself, to an output that was left split.
  if ((op == "aten::add" || op == "aten::add_") && find_(at(1)) && at(1).dim() == 1 &&
      !find_(at(0)) && at(0).dim() > 1 && at(0).size(-1) == at(1).size(0) && at(1).size(0) > 1) {
    return std::nullopt;
  }
  for (c10::IValue& argument : arguments) {
    dispatch::replace_tensors(argument, [&](const at::Tensor& tensor) { return whole(tensor); });
  }
  return std::nullopt;
}

at::Tensor TensorParallel::linear(at::Tensor input, const at::Tensor& weight,
                                  const at::Tensor& bias) {
  const Split* const split = find_(weight);
  if (split_dim(weight) == 1) {
    // A layer that is wider than this one's input, as fused q, k and v are, is cut up on the way.
    for (const auto& [column, width] : std::exchange(unpaired_, {})) {
      if (learnt_ && width <= weight.size(1)) learnt_->insert(column);
    }
    if (input.size(-1) != weight.size(1)) input = scatter_to_tp(input, -1, group_);
    const at::Tensor output = all_reduce_from_tp(at::linear(input, weight), group_);
    return bias.defined() ? output.add(whole(bias).to(output.scalar_type())) : output;
  }
  if (learnt_) unpaired_.emplace_back(split, weight.size(0));
  if (input.size(-1) != weight.size(1)) input = all_gather_from_tp(input, -1, group_);
  const at::Tensor own_bias =
      !bias.defined() || find_(bias) ? bias : scatter_to_tp(bias, 0, group_);
  const at::Tensor output = at::linear(copy_to_tp(input, group_), weight, own_bias);
  return paired_.contains(split) ? output : all_gather_from_tp(output, -1, group_);
}

at::Tensor TensorParallel::embedding(std::span<c10::IValue> arguments) const {
  const at::Tensor& table = arguments[0].toTensor();
  const at::Tensor& ids = arguments[1].toTensor();
  const int64_t padding = arguments[2].toInt();
  const bool by_frequency = arguments[3].toBool();
  if (split_dim(table) == 1 || by_frequency) {
    const bool by_columns = split_dim(table) == 1;
    const at::Tensor found =
        at::embedding(by_columns ? table : whole(table), ids, padding, by_frequency);
    return by_columns ? all_gather_from_tp(found, -1, group_) : found;
  }
  const int64_t rows = table.size(0);
  const int64_t first = rows * group_.rank();
  const at::Tensor own = ids.sub(first);
  // An id that is on no rank is left for the op to refuse.
  const at::Tensor is_elsewhere =
      own.lt(0)
          .logical_or(own.ge(rows))
          .logical_and(ids.ge(0).logical_and(ids.lt(rows * group_.size())));
  const at::Tensor found =
      at::embedding(table, own.masked_fill(is_elsewhere, 0),
                    padding >= first && padding < first + rows ? padding - first : -1);
  return all_reduce_from_tp(found.masked_fill(is_elsewhere.unsqueeze(-1), 0), group_);
}

void TensorParallel::forget_pairs() {
  paired_.clear();
  unpaired_.clear();
  learnt_.reset();
}

void TensorParallel::start_learning() {
  forget_pairs();
  learnt_.emplace();
}

void TensorParallel::stop_learning() {
  paired_ = std::exchange(learnt_, std::nullopt).value_or(paired_);
  unpaired_.clear();
}

std::string pair_layers(MeshMode& mode, const memory::TrainState& train_state,
                        c10::function_ref<at::Tensor()> loss_of_batch, double tolerance) {
  TensorParallel& layers = mode.tensor_parallel();
  const memory::ForwardSnapshot snapshot(train_state);
  const std::function<void()> restore_modes = train_state.model->switch_mode(/*training=*/false);
  const auto measure = [&] {
    Norms norms;
    train_state.host->attempt([&] { norms = norms_of(mode, train_state, loss_of_batch); });
    return norms;
  };
  const auto put_back = [&] {
    restore_modes();
    snapshot.restore();
  };

  std::string objection;
  bool has_learnt = false;
  try {
    layers.start_learning();
    const Norms expected = measure();
    layers.stop_learning();
    has_learnt = true;
    if (!are_near(expected, measure(), tolerance)) objection = "the results changed";
  } catch (const std::exception& error) {
    objection = "the model failed: " + message_of(error).substr(0, message_of(error).find('\n'));
    if (!has_learnt || train_state.host->is_interrupt(error)) {
      layers.forget_pairs();
      put_back();
      throw;
    }
  }
  put_back();
  ProcessGroup& group = mode.device_mesh().along(Axis::tp);
  const at::Tensor objections =
      at::scalar_tensor(objection.empty() ? 0 : 1, at::TensorOptions(train_state.device));
  if (group.all_reduce(objections, "pairing tensor-parallel layers")().item<float>() == 0) {
    return c10::str(layers.paired_layers(), " column-split layers hand their output on split");
  }
  layers.forget_pairs();
  return "every layer's output is gathered, since with them left split " +
         (objection.empty() ? "the results changed" : objection);
}

}  // namespace stoker::distributed
