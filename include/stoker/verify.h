#pragma once

// Checks Stoker against plain PyTorch on your own model.

#include <functional>
#include <memory>
#include <ostream>
#include <span>
#include <string>

#include "stoker/accelerator.h"

namespace stoker {

/// How Stoker compares with plain PyTorch on one model. Errors are relative, and the worst of all
/// updates. Both sides start each update from the same weights and draw the same dropout masks.
/// On a GPU or with `split_batch` they could not, so dropout is off there.
struct Verification {
  /// The largest relative errors that pass.
  struct Tolerances {
    double values;     ///< For the loss and the update.
    double gradients;  ///< For the gradients.
  };
  /// The tolerances in fp32. A ReLU input within rounding of zero takes either side, which shows in
  /// the gradient alone. In a DenseNet, that puts torch's own fp32 gradient up to 7e-3 from its
  /// float64 one.
  static constexpr Tolerances kFp32{1e-4, 3e-2};
  // The plain side keeps the model's own precision, so that these measure what a lower one costs.
  static constexpr Tolerances k16Bit{2e-2, 0.25};  ///< In 16 bits, or with TF32.
  static constexpr Tolerances k8Bit{0.1, 0.5};     ///< In FP8.

  std::string precision;  ///< What Stoker's side ran in.
  std::string memory;     ///< What was recomputed or offloaded on Stoker's side, if anything.
  Tolerances tolerances = kFp32;  ///< Those of that precision.
  double loss_error = 0;          ///< The relative error of the loss.
  double gradient_error = 0;      ///< In the L2 norm over all parameters.
  double update_error = 0;        ///< Of weights or buffers, after an update from equal gradients.
  double max_error = 0;           ///< The largest of the three errors.
  bool ok = false;                ///< Whether each error is within its tolerance.

  double plain_seconds = 0;       ///< Plain PyTorch's time for an update.
  double stoker_seconds = 0;      ///< Stoker's time for an update.
  double speedup = 0;             ///< The first divided by the second.
  int64_t plain_peak_bytes = 0;   ///< The peak of CPU tensors, parameters included.
  int64_t stoker_peak_bytes = 0;  ///< The same with Stoker.

  /// The result, for printing.
  std::string text() const;
};

/// Prints the result's `text()`.
std::ostream& operator<<(std::ostream& stream, const Verification& verification);

/// A disposable copy of a model, with its optimizer and forward function.
struct Trainee {
  ModelRef model;          ///< The copy.
  OptimizerRef optimizer;  ///< An optimizer of its parameters.
  Forward forward;         ///< Keeps alive whatever the other members refer to.
};

/// Trains copies of a model on `batches`, plain PyTorch beside Stoker, and compares them. Every
/// copy is given the first one's weights. Prints the result if `config.verbose`, and leaves torch's
/// CPU generator as it was.
Verification verify(const std::function<Trainee()>& make_copy, std::span<const Tree> batches,
                    const AcceleratorConfig& config,
                    const std::shared_ptr<Host>& host = std::make_shared<Host>());

/// The same for LibTorch modules, which cannot in general be copied: `make_model()` returns a new
/// holder or shared pointer, `make_optimizer(parameters)` an optimizer, and `forward(model, batch)`
/// the loss.
template <class MakeModel, class MakeOptimizer, class ForwardOf>
  requires std::invocable<MakeOptimizer, std::vector<at::Tensor>>
Verification verify(MakeModel make_model, MakeOptimizer make_optimizer,
                    std::span<const Tree> batches, ForwardOf forward,
                    const AcceleratorConfig& config = {}) {
  const auto make_copy = [&] {
    auto model = make_model();
    using Made = decltype(make_optimizer(model->parameters()));
    // Not make_shared: LibTorch's optimizers cannot all be moved.
    const std::shared_ptr<Made> optimizer(new Made(make_optimizer(model->parameters())));
    return Trainee{model, *optimizer,
                   [model, optimizer, &forward](const Tree& batch) mutable -> Tree {
                     return forward(model, batch);
                   }};
  };
  return verify(make_copy, batches, config);
}

}  // namespace stoker
