#pragma once

// Stoker's optimizers for C++. Each is a LibTorch optimizer that also works alone.
//
//     stoker::FusedAdamW optimizer(model->parameters(), {.lr = 3e-4, .state_bits = 8});

#include <torch/optim/optimizer.h>

#include "stoker/optim/param_state.h"

namespace stoker {

/// Any algorithm on the fused update. `torch::save` and `torch::load` use the format of LibTorch's
/// own optimizers, so that a file goes to and from the one with the same rule.
class FusedOptimizer : public torch::optim::Optimizer {
 public:
  /// Has no parameters until `add_group`.
  explicit FusedOptimizer(const optim::Algorithm& defaults);

  /// Throws, naming the option, if a setting is out of range.
  void add_group(std::vector<at::Tensor> parameters, const optim::Algorithm& settings);

  /// May be changed between steps.
  optim::Algorithm& algorithm(size_t group = 0);

  at::Tensor step(LossClosure closure = nullptr) final;
  void save(torch::serialize::OutputArchive& archive) const override;
  /// Changes nothing unless the archive fits.
  void load(torch::serialize::InputArchive& archive) override;

  /// A slot for each parameter that has a gradient, or for `all`, and taking them back.
  std::vector<optim::ParamState> slots(bool all = false) const;
  void store(std::span<const optim::ParamState> slots);
};

template <class Rule>
class OptimizerOf final : public FusedOptimizer {
 public:
  explicit OptimizerOf(std::vector<at::Tensor> parameters, const Rule& settings = {})
      : FusedOptimizer(settings) {
    add_group(std::move(parameters), settings);
  }

  void add_group(std::vector<at::Tensor> parameters, const Rule& settings) {
    FusedOptimizer::add_group(std::move(parameters), settings);
  }

  Rule& settings(size_t group = 0) { return std::get<Rule>(algorithm(group)); }
};

using FusedAdamW = OptimizerOf<rules::AdamW>;
using Lion = OptimizerOf<rules::Lion>;
using SGD = OptimizerOf<rules::SGD>;
using RMSProp = OptimizerOf<rules::RMSProp>;
using Adafactor = OptimizerOf<rules::Adafactor>;
using Muon = OptimizerOf<rules::Muon>;

}  // namespace stoker
