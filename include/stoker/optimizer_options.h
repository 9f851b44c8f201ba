#pragma once

// The options of Stoker's optimizers, named as torch names them. In the equations, w is a weight
// and g its gradient. `kName` is what OptimizerFactory calls the optimizer.

#include <array>
#include <optional>
#include <string>

#include "stoker/core/options.h"

namespace stoker::options {

///     m += (1 - beta1) (g - m)
///     v  = beta2 v + (1 - beta2) g^2
///     w  = (1 - lr weight_decay) w - lr m' / (sqrt(v') + eps)
///
/// m' and v' are corrected for their start at zero. AMSGrad takes the largest v so far.
struct AdamW {
  static constexpr const char* kName = "adamw";

  double lr = 1e-3;
  std::array<double, 2> betas{0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 0.01;
  int64_t state_bits = 32;
  bool amsgrad = false;
  bool maximize = false;
  bool decoupled_weight_decay = true;  ///< False makes it Adam, whose decay joins the gradient.

  static const OptionTable<AdamW>& options();
  bool operator==(const AdamW&) const = default;
};

///     w  = (1 - lr weight_decay) w - lr sign(beta1 m + (1 - beta1) g)
///     m += (1 - beta2) (g - m)
struct Lion {
  static constexpr const char* kName = "lion";

  double lr = 1e-4;
  std::array<double, 2> betas{0.9, 0.99};
  double weight_decay = 0;
  bool maximize = false;

  static const OptionTable<Lion>& options();
  bool operator==(const Lion&) const = default;
};

///     g += weight_decay w
///     b  = momentum b + (1 - dampening) g, but g at first
///     w -= lr b, or with Nesterov's look-ahead, lr (g + momentum b)
struct SGD {
  static constexpr const char* kName = "sgd";

  double lr = 1e-3;
  double momentum = 0;
  double dampening = 0;
  double weight_decay = 0;
  bool nesterov = false;
  bool maximize = false;

  static const OptionTable<SGD>& options();
  void check_together() const;
  bool operator==(const SGD&) const = default;
};

///     g += weight_decay w
///     v  = alpha v + (1 - alpha) g^2
///     b  = momentum b + g / (sqrt(v) + eps)
///     w -= lr b
///
/// If centered, the square of the same average of g is taken from v under the root.
struct RMSProp {
  static constexpr const char* kName = "rmsprop";

  double lr = 1e-2;
  double alpha = 0.99;
  double eps = 1e-8;
  double weight_decay = 0;
  double momentum = 0;
  bool centered = false;
  bool maximize = false;

  static const OptionTable<RMSProp>& options();
  bool operator==(const RMSProp&) const = default;
};

/// torch's Adafactor. With t the step, b = 1 - t^beta2_decay, and r and c the b-averages of the row
/// and column means of g^2 over the last two dimensions:
///
///     u = g / sqrt(max(r c / mean(r), eps1^2))
///     w = (1 - lr weight_decay) w - max(eps2, rms(w)) min(lr, 1 / sqrt(t)) u / max(1, rms(u) / d)
///
/// A vector averages g^2 itself.
struct Adafactor {
  static constexpr const char* kName = "adafactor";

  double lr = 1e-2;
  double beta2_decay = -0.8;
  /// By default, eps1 is the epsilon of fp32, or of the weights if they are wider.
  std::array<std::optional<double>, 2> eps{std::nullopt, 1e-3};
  double d = 1;
  double weight_decay = 0;
  bool maximize = false;

  static const OptionTable<Adafactor>& options();
  void check_together() const;
};

/// torch's Muon, for matrices:
///
///     b += (1 - momentum) (g - b)
///     x  = b, or with Nesterov's look-ahead, g + momentum (b - g)
///     w  = (1 - lr weight_decay) w - lr k orthogonalise(x)
///
/// `adjust_lr_fn` says how k follows from the shape. Other parameters take AdamW, with the same
/// learning rate and decay.
struct Muon {
  static constexpr const char* kName = "muon";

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
};

}  // namespace stoker::options
