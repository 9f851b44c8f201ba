#pragma once

// The gradients that a backward pass gives to parameters of another optimizer.

#include <span>

#include "stoker/core/model.h"

namespace stoker::engine {

/// While it lives, gradients arrive apart from those that were there. They are then divided by the
/// loss scale, which only the Accelerator's own update would take out.
class UnscaledGradients {
 public:
  /// For whatever `loss` or the model trains beside `own`.
  UnscaledGradients(const at::Tensor& loss, const Model& model, std::span<const at::Tensor> own,
                    double loss_scale);
  ~UnscaledGradients();
  UnscaledGradients(const UnscaledGradients&) = delete;
  UnscaledGradients& operator=(const UnscaledGradients&) = delete;

  /// After the backward pass. Returns the tensors that it gave a gradient.
  std::vector<at::Tensor> finish();

 private:
  std::vector<std::pair<at::Tensor, at::Tensor>> leaves_and_earlier_;
  double loss_scale_;
};

/// Clears the gradients that are not finite, so that no other optimizer steps on them.
void clear_non_finite_gradients(const Model& model, std::vector<at::Tensor> others);

}  // namespace stoker::engine
