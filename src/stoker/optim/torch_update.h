#pragma once

// The second pass of an update by torch's ops, where Stoker's kernel cannot run.

#include <span>
#include <vector>

#include "stoker/optim/averages.h"
#include "stoker/optim/param_state.h"

namespace stoker::optim {

/// What the fused kernel does for one parameter, by torch's ops: for any device, type and layout.
/// `number` keeps the parameter's rounding noise apart from other parameters'.
void step_by_torch(const ParamState& param, const kernels::Rule& rule, const at::Tensor& gradient,
                   double gradient_scale, int64_t number);

/// The same by torch's fused ops, on a GPU.
class TorchFusedStep {
 public:
  /// Whether torch has a fused op for the parameter's rule, type and device.
  static bool takes(const ParamState& param);

  /// Both must live until `run`, and have one layout.
  void add(const ParamState& param, const at::Tensor& gradient);

  /// The gradients may be overwritten, unless the scale is 1.
  void run(double gradient_scale);

 private:
  /// Parameters with the same settings, step count and device.
  struct Group {
    const ParamState* first;
    std::vector<at::Tensor> weights, gradients;
    std::array<std::vector<at::Tensor>, rules::kMaxStates> state;
  };

  static void step(const Group& group, double gradient_scale);

  std::vector<Group> groups_;
};

/// Moves averages of any type on any device. Waits for a GPU, unless `allowed` is a flag there,
/// which may forbid the move.
void average_by_torch(std::span<const Averages::Entry* const> entries, double one_minus_decay,
                      const at::Tensor& allowed = {});

}  // namespace stoker::optim
