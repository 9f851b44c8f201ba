#pragma once

#include <c10/core/Event.h>

#include "stoker/optim/update.h"

namespace stoker::optim {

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
