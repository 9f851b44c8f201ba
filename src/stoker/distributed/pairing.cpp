#include "stoker/distributed/pairing.h"

#include <ATen/ops/scalar_tensor.h>
#include <c10/util/ScopeExit.h>

#include <unordered_set>

#include "stoker/core/errors.h"
#include "stoker/dispatch/graph.h"
#include "stoker/memory/forward_snapshot.h"

namespace stoker::distributed {
namespace {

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
