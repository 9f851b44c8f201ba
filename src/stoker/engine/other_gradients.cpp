#include "stoker/engine/other_gradients.h"

#include <c10/core/GradMode.h>

#include <cmath>
#include <unordered_set>

#include "stoker/dispatch/graph.h"
#include "stoker/optim/norm.h"

namespace stoker::engine {

UnscaledGradients::UnscaledGradients(const at::Tensor& loss, const Model& model,
                                     std::span<const at::Tensor> own, double loss_scale)
    : loss_scale_(loss_scale) {
  std::unordered_set<const c10::TensorImpl*> seen;
  for (const at::Tensor& parameter : own) seen.insert(parameter.unsafeGetTensorImpl());
  // A reentrant checkpoint hides its weights from the graph, and the graph may reach other models.
  std::vector<at::Tensor> leaves = dispatch::leaves_of(loss);
  for (const auto& named : model.parameters()) leaves.push_back(named.second);
  for (const at::Tensor& leaf : leaves) {
    if (leaf.requires_grad() && seen.insert(leaf.unsafeGetTensorImpl()).second) {
      leaves_and_earlier_.emplace_back(leaf, std::exchange(leaf.mutable_grad(), {}));
    }
  }
}

UnscaledGradients::~UnscaledGradients() {
  for (const auto& [leaf, earlier] : leaves_and_earlier_) leaf.mutable_grad() = earlier;
}

std::vector<at::Tensor> UnscaledGradients::finish() {
  const c10::NoGradGuard no_grad;
  std::vector<at::Tensor> reached;
  for (auto& [leaf, earlier] : leaves_and_earlier_) {
    if (!leaf.grad().defined()) continue;
    const at::Tensor arrived = leaf.mutable_grad().div_(loss_scale_);
    if (!earlier.defined()) {
      earlier = arrived;
    } else {
      earlier = earlier.is_sparse() ? arrived.add(earlier) : earlier.add_(arrived);
    }
    reached.push_back(leaf);
  }
  return reached;
}

void clear_non_finite_gradients(const Model& model, std::vector<at::Tensor> others) {
  for (const auto& named : model.parameters()) others.push_back(named.second);
  for (const at::Tensor& leaf : others) {
    if (leaf.grad().defined() && !std::isfinite(optim::global_norm({&leaf.grad(), 1}))) {
      leaf.mutable_grad().reset();
    }
  }
}

}  // namespace stoker::engine
