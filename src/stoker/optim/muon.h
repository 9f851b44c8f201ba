#pragma once

#include <optional>
#include <string>

#include "stoker/kernels/rules/adam.h"
#include "stoker/optim/direction.h"

namespace stoker::rules {

/// torch's Muon, for matrices:
///
///     b += (1 - momentum) (g - b)
///     x  = b, or with Nesterov's look-ahead, g + momentum (b - g)
///     w  = (1 - lr weight_decay) w - lr k orthogonalise(x)
///
/// `adjust_lr_fn` says how k follows from the shape. Other parameters take AdamW, with the same
/// rate and decay.
struct Muon {
  static constexpr const char* kName = "muon";
  static constexpr bool kCountsSteps = false;
  static constexpr StateNames kStateNames{"momentum_buffer"};

  double lr = 1e-3;
  double weight_decay = 0.1;
  double momentum = 0.95;
  bool nesterov = true;
  std::array<double, 3> ns_coefficients{3.4445, -4.7750, 2.0315};
  double eps = 1e-7;
  int64_t ns_steps = 5;
  std::optional<std::string> adjust_lr_fn;
  bool use_muon = true;  ///< False gives a group's matrices to AdamW too, as suits embeddings.
  std::array<double, 2> adamw_betas{0.9, 0.999};
  double adamw_eps = 1e-8;

  static const OptionTable<Muon>& options();

  /// The rule for a parameter that Muon does not take itself.
  std::optional<AdamW> delegate_for(const at::Tensor& weight) const;

  std::optional<Shape> state_shape(int state, at::IntArrayRef weight) const;
  Direction direction(const DirectionInput& input) const;
};

}  // namespace stoker::rules
