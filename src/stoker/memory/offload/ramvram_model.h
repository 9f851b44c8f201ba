#pragma once

#include <functional>

#include "stoker/core/model.h"
#include "stoker/core/tree.h"
#include "stoker/memory/offload/options.h"

namespace stoker {
namespace memory {
class OffloadedActivations;
class OffloadedWeights;
}  // namespace memory

/// Runs a model whose weights and gradients stay in a slower tier, and visit the device op by op.
/// Saved activations beyond a quarter of the limit leave too. The model's own parameters suit any
/// optimizer.
///
///     stoker::RAMVRAMModel offloaded(model, {.device = torch::kCPU, .budget = "2GiB"});
///     offloaded.run([&](const stoker::Tree& x) { return model->forward(x); }, inputs);
class RAMVRAMModel {
 public:
  /// Throws, with the model as it was, if the limit cannot hold its largest weight twice over.
  explicit RAMVRAMModel(ModelRef model, const OffloadOptions& options = {});

  /// `forward` on the inputs, moved to the device. It and its backward pass throw
  /// c10::OutOfMemoryError if they go past the limit.
  Tree run(const std::function<Tree(const Tree& inputs)>& forward, const Tree& inputs);

  const ModelRef& get_model() const { return model_; }
  c10::Device device() const { return tiers_.slow->device(); }
  int64_t limit_bytes() const { return tiers_.limit_bytes; }
  memory::OffloadStore::Traffic traffic() const { return tiers_.slow->traffic(); }
  std::string report() const;

 private:
  int64_t resident_bytes() const;

  ModelRef model_;
  memory::Tiers tiers_;
  std::shared_ptr<memory::OffloadedWeights> weights_;
  std::shared_ptr<memory::OffloadedActivations> activations_;
};

}  // namespace stoker
