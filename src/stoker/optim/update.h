#pragma once

#include <c10/core/Event.h>

#include <string>

#include "stoker/averages.h"
#include "stoker/optim/optimizer.h"

namespace stoker::optim {

struct UpdateSettings {
  double gradient_scale = 1;  ///< Turns the stored gradients into the true ones.
  double max_grad_norm = 0;   ///< 0 for no clipping.
  bool fused = true;
  EMA* ema = nullptr;
  /// Of these parameters' gradients, if other ranks have a share in it.
  std::function<double(std::span<const at::Tensor>)> norm;
};

struct UpdateResult {
  double grad_norm = 0;  ///< Of the true gradients, before clipping.
  size_t gradients = 0;  ///< How many parameters had one.
  /// A parameter whose gradient is not finite. If there is one, nothing was changed.
  at::Tensor not_finite;
  std::string method;              ///< For the report: "fused", or what ran instead and why.
  bool rounds_to_nearest = false;  ///< Whether the optimizer's own step took 16-bit weights.
};

/// Clips the gradients of the optimizer's `parameters`, steps it and moves the EMA. The gradients
/// may be overwritten, and must be cleared afterwards.
UpdateResult update(Optimizer& optimizer, std::span<const at::Tensor> parameters,
                    const UpdateSettings& settings);

/// A whole update that a GPU carries out while the host goes on. The GPU skips it by itself if a
/// gradient is not finite. Until the host learns of that, the optimizer and the EMA count it.
class QueuedUpdate {
 public:
  /// Null, with nothing changed, if some part of the update needs the host.
  static std::unique_ptr<QueuedUpdate> start(const OptimizerRef& optimizer,
                                             const UpdateSettings& settings);

  /// Whether the update is made, as a flag on its GPU.
  at::Tensor is_made() const;

  /// Waits for the norm, but not for the step. After a skip, takes the counts back.
  UpdateResult finish();

 private:
  QueuedUpdate(OptimizerRef optimizer, std::vector<ParamState> params, EMA* ema);
  void take_counts_back();

  OptimizerRef optimizer_;
  std::vector<ParamState> params_;
  EMA* ema_;
  int64_t ema_updates_ = 0;  ///< With this one.
  at::Tensor clip_result_;   ///< In pinned memory.
  at::Tensor clip_result_on_gpu_;
  c10::Event arrived_;
};

}  // namespace stoker::optim
