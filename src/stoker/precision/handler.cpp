#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <algorithm>
#include <unordered_set>

#include "stoker/core/tensors.h"
#include "stoker/dispatch/scope.h"
#include "stoker/hardware/device.h"
#include "stoker/precision.h"

namespace stoker {
namespace {

/// The tensors whose `grad` a backward pass from `loss` adds to.
std::vector<at::Tensor> leaves_under(const at::Tensor& loss) {
  using torch::autograd::Node;
  std::vector<at::Tensor> leaves;
  std::vector<Node*> waiting{loss.grad_fn().get()};
  std::unordered_set<Node*> seen;
  while (!waiting.empty()) {
    Node* node = waiting.back();
    waiting.pop_back();
    if (!node || !seen.insert(node).second) continue;
    TORCH_CHECK_VALUE(node->name() != "CheckpointFunctionBackward",
                      "a reentrant checkpoint hides its parameters, whose gradients would stay "
                      "scaled; pass use_reentrant=False, or use an Accelerator");
    if (const auto* leaf = dynamic_cast<torch::autograd::AccumulateGrad*>(node)) {
      leaves.push_back(leaf->variable);
    }
    for (const auto& edge : node->next_edges()) waiting.push_back(edge.function.get());
  }
  return leaves;
}

bool has_finite_gradient(const at::Tensor& leaf) {
  const at::Tensor& gradient = leaf.grad();
  return !gradient.defined() || (gradient.is_sparse() ? gradient.coalesce().values() : gradient)
                                    .isfinite()
                                    .all()
                                    .item<bool>();
}

}  // namespace

PrecisionHandler::PrecisionHandler(const Policy& policy, bool use_dynamic_scale,
                                   const std::optional<LossScaleConfig>& loss_scale_config)
    : policy_(policy),
      is_dynamic_(use_dynamic_scale),
      loss_scale_(loss_scale_config.value_or(
          use_dynamic_scale ? LossScaleConfig() : LossScaleConfig{.initial_scale = 1})) {}

Tree PrecisionHandler::compute(const Function& function, const Tree& inputs) const {
  const std::vector<at::Tensor> tensors = inputs.tensors();
  const at::DeviceType device = (tensors.empty() ? choose_device({}) : tensors[0].device()).type();
  const at::ScalarType working = policy_.working_dtype();
  dispatch::ScopeSettings settings{.kernels = device == at::kCPU, .device = device};
  if (is_half(working)) settings.autocast = working;
  if (is_fp8(policy_.compute_dtype)) {
    TORCH_CHECK_VALUE(device == at::kCPU, "FP8 runs on the CPU only, but the inputs are on ",
                      device, "; ask for c=bf16");
    settings.fp8 = policy_.compute_dtype;
  }
  const dispatch::Scope scope(dispatch::shared(settings));
  return function(tree::tree_cast(inputs, working));
}

PrecisionHandler::Function PrecisionHandler::inference_wrapper(Function function) const {
  return [this, function = std::move(function)](const Tree& inputs) {
    const c10::NoGradGuard no_grad;
    return tree::tree_cast(compute(function, inputs), policy_.result_dtype());
  };
}

std::function<PrecisionHandler::Step(const Tree&)> PrecisionHandler::training_step_wrapper(
    Function function) {
  return [this, function = std::move(function)](const Tree& inputs) -> Step {
    const Tree result = compute(function, inputs);
    const auto* loss = result.as<at::Tensor>();
    TORCH_CHECK_VALUE(loss && loss->defined() && loss->numel() == 1 && loss->grad_fn(),
                      "a training step must return a scalar loss that has a gradient, and leave "
                      "backward to the wrapper, but returned ",
                      result.describe());
    return {widened(loss->detach()), backward(*loss)};
  };
}

bool PrecisionHandler::backward(const at::Tensor& loss) {
  const std::vector<at::Tensor> leaves = leaves_under(loss);
  std::vector<at::Tensor> totals;
  totals.reserve(leaves.size());
  for (const at::Tensor& leaf : leaves) totals.push_back(std::exchange(leaf.mutable_grad(), {}));
  const auto put_back = c10::make_scope_exit([&] {
    for (size_t i = 0; i < leaves.size(); ++i) leaves[i].mutable_grad() = totals[i];
  });

  const dispatch::Autocast off(loss.device().type(), std::nullopt);
  loss_scale_.scale(loss).tensor().backward();
  const bool finite = std::ranges::all_of(leaves, has_finite_gradient);
  for (size_t i = 0; finite && i < leaves.size(); ++i) {
    const at::Tensor& gradient = leaves[i].grad();
    if (!gradient.defined()) continue;
    gradient.div_(loss_scale_.loss_scale());
    totals[i] = totals[i].defined() ? totals[i].add_(gradient) : gradient;
  }
  if (is_dynamic_) loss_scale_.adjust(finite);
  return finite;
}

}  // namespace stoker
