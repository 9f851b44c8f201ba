#pragma once

// The options of Stoker's optimizers, named as torch names them. In the equations, w is a weight
// and g its gradient. `kName` is what OptimizerFactory calls the optimizer.

#include <array>
#include <optional>
#include <string>

#include "stoker/core/options.h"

namespace stoker::options {

/// The options of FusedAdamW. In the equations, w is a weight and g its gradient.
///
///     m += (1 - beta1) (g - m)
///     v  = beta2 v + (1 - beta2) g^2
///     w  = (1 - lr weight_decay) w - lr m' / (sqrt(v') + eps)
///
/// The primes stand for bias correction.
struct AdamW {
  static constexpr const char* kName = "adamw";  ///< Its name for OptimizerFactory.

  double lr = 1e-3;                         ///< The learning rate.
  std::array<double, 2> betas{0.9, 0.999};  ///< The decays of m and v.
  double eps = 1e-8;                        ///< Added to the denominator.
  double weight_decay = 0.01;               ///< Multiplied by the learning rate.
  int64_t state_bits = 32;                  ///< 32, or 8 to keep each moment in a byte.
  bool amsgrad = false;                     ///< Whether to take the largest v so far.
  bool maximize = false;                    ///< Whether to ascend the gradient.
  bool decoupled_weight_decay = true;  ///< False makes it Adam, whose decay joins the gradient.

  /// @cond internal
  static const OptionTable<AdamW>& options();
  bool operator==(const AdamW&) const = default;
  /// @endcond
};

/// The options of Lion, which steps by the sign of the momentum.
///
///     w  = (1 - lr weight_decay) w - lr sign(beta1 m + (1 - beta1) g)
///     m += (1 - beta2) (g - m)
struct Lion {
  static constexpr const char* kName = "lion";  ///< Its name for OptimizerFactory.

  double lr = 1e-4;  ///< The learning rate.
  /// The momentum's weight in the step, and its decay.
  std::array<double, 2> betas{0.9, 0.99};
  double weight_decay = 0;  ///< Decoupled, as in AdamW.
  bool maximize = false;    ///< Whether to ascend the gradient.

  /// @cond internal
  static const OptionTable<Lion>& options();
  bool operator==(const Lion&) const = default;
  /// @endcond
};

/// The options of SGD, with torch's rule.
///
///     g += weight_decay w
///     b  = momentum b + (1 - dampening) g, but g at first
///     w -= lr b, or with Nesterov's look-ahead, lr (g + momentum b)
struct SGD {
  static constexpr const char* kName = "sgd";  ///< Its name for OptimizerFactory.

  double lr = 1e-3;         ///< The learning rate.
  double momentum = 0;      ///< The decay of b.
  double dampening = 0;     ///< The share of the gradient that b leaves out.
  double weight_decay = 0;  ///< An L2 penalty, which joins the gradient.
  bool nesterov = false;    ///< Whether to use Nesterov momentum.
  bool maximize = false;    ///< Whether to ascend the gradient.

  /// @cond internal
  static const OptionTable<SGD>& options();
  void check_together() const;
  bool operator==(const SGD&) const = default;
  /// @endcond
};

/// The options of RMSProp, with torch's rule.
///
///     g += weight_decay w
///     v  = alpha v + (1 - alpha) g^2
///     b  = momentum b + g / (sqrt(v) + eps)
///     w -= lr b
struct RMSProp {
  static constexpr const char* kName = "rmsprop";  ///< Its name for OptimizerFactory.

  double lr = 1e-2;         ///< The learning rate.
  double alpha = 0.99;      ///< The decay of v.
  double eps = 1e-8;        ///< Added to the denominator.
  double weight_decay = 0;  ///< An L2 penalty, which joins the gradient.
  double momentum = 0;      ///< The decay of b.
  /// Whether the square of the same average of g is taken from v under the root.
  bool centered = false;
  bool maximize = false;  ///< Whether to ascend the gradient.

  /// @cond internal
  static const OptionTable<RMSProp>& options();
  bool operator==(const RMSProp&) const = default;
  /// @endcond
};

/// torch's Adafactor. With t the step, b = 1 - t^beta2_decay, and r and c the b-averages of the row
/// and column means of g^2 over the last two dimensions:
///
///     u = g / sqrt(max(r c / mean(r), eps1^2))
///     w = (1 - lr weight_decay) w - max(eps2, rms(w)) min(lr, 1 / sqrt(t)) u / max(1, rms(u) / d)
///
/// A vector averages g^2 itself.
struct Adafactor {
  static constexpr const char* kName = "adafactor";  ///< Its name for OptimizerFactory.

  double lr = 1e-2;           ///< The learning rate, which limits the relative step size.
  double beta2_decay = -0.8;  ///< The exponent that gives the decay b.
  /// eps1 and eps2. By default, eps1 is the epsilon of fp32, or of the weights if they are wider.
  std::array<std::optional<double>, 2> eps{std::nullopt, 1e-3};
  double d = 1;             ///< The RMS at which the update is clipped.
  double weight_decay = 0;  ///< Decoupled, as in AdamW.
  bool maximize = false;    ///< Whether to ascend the gradient.

  /// @cond internal
  static const OptionTable<Adafactor>& options();
  void check_together() const;
  /// @endcond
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
  static constexpr const char* kName = "muon";  ///< Its name for OptimizerFactory.

  double lr = 1e-3;           ///< The learning rate.
  double weight_decay = 0.1;  ///< Decoupled, as in AdamW.
  double momentum = 0.95;     ///< The decay of b.
  bool nesterov = true;       ///< Whether to use Nesterov momentum.
  /// The coefficients of the Newton-Schulz iteration, which orthogonalises.
  std::array<double, 3> ns_coefficients{3.4445, -4.7750, 2.0315};
  double eps = 1e-7;     ///< Keeps that iteration from dividing by zero.
  int64_t ns_steps = 5;  ///< The steps of that iteration.
  /// "original", as by default, "match_rms_adamw" or "spectral_unclamped".
  std::optional<std::string> adjust_lr_fn;
  bool use_muon = true;  ///< False gives a group's matrices to AdamW too, as suits embeddings.
  std::array<double, 2> adamw_betas{0.9, 0.999};  ///< For the parameters that take AdamW.
  double adamw_eps = 1e-8;                        ///< For the parameters that take AdamW.

  /// @cond internal
  static const OptionTable<Muon>& options();
  /// @endcond
};

}  // namespace stoker::options
