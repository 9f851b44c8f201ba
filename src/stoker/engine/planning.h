#pragma once

// Planning without training. Neither function leaves a trace in the weights, the gradients, the
// buffers or the random state, and neither needs the memory that it predicts.

#include "stoker/core/host.h"
#include "stoker/engine/config.h"
#include "stoker/engine/loss.h"
#include "stoker/memory/plan/plan.h"
#include "stoker/optim/ema.h"
#include "stoker/optim/optimizer.h"

namespace stoker {

struct PlanOptions {
  /// In any form of `memory_budget`. By default, the config's.
  OptionValue budget;
  AcceleratorConfig config;
  EMA* ema = nullptr;
  std::shared_ptr<Host> host = std::make_shared<Host>();
};

/// What a whole update on this batch needs on the device that the model is on, and the cheapest way
/// to fit it in the budget. Throws c10::ValueError, with the smallest that would do, if there is
/// none.
TrainingPlan plan(const ModelRef& model, const OptimizerRef& optimizer, const Tree& batch,
                  const Forward& forward, const PlanOptions& options = {});

/// The largest batch for which a whole update fits as it is written. Without a budget, that is in
/// 90% of the free memory. `make_batch` may give fewer rows than it is asked for, if it has no
/// more.
int64_t find_batch_size(const ModelRef& model, const OptimizerRef& optimizer,
                        const std::function<Tree(int64_t rows)>& make_batch, const Forward& forward,
                        const PlanOptions& options = {},
                        std::optional<int64_t> max_batch_size = std::nullopt);

}  // namespace stoker
