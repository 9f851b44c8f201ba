#pragma once

#include <unordered_map>

#include "stoker/engine/budget_keeper.h"
#include "stoker/engine/grad_accumulator.h"
#include "stoker/engine/pieces.h"
#include "stoker/memory/forward_snapshot.h"

namespace stoker::engine {

/// One micro-batch's forward and backward passes under a budget, in as many pieces as the plan
/// says.
///
/// A piece that runs out of memory is run again under a new plan, from the same buffers and random
/// state. The window's earlier work is kept, and a weight whose gradient the failed backward pass
/// had already added to is passed over, so nothing is lost or counted twice.
class BudgetedStep {
 public:
  BudgetedStep(BudgetKeeper& keeper, GradAccumulator& accumulator,
               std::shared_ptr<const dispatch::ScopeSettings> scope, ForwardPass forward)
      : keeper_(keeper),
        accumulator_(accumulator),
        window_(accumulator.window()),
        scope_(std::move(scope)),
        forward_(std::move(forward)) {}

  Outcome run(const Tree& batch);

 private:
  /// For each leaf, how many of a piece's gradients it has had.
  using GradientCounts = std::unordered_map<const c10::TensorImpl*, int>;

  void run_in_pieces(const Tree& rows, const GradientCounts& earlier, int failures);
  void run_piece(const Tree& piece, const GradientCounts& earlier, int failures);
  Outcome attempt(const Tree& piece, memory::ForwardSnapshot& snapshot,
                  const GradientCounts& earlier, GradientCounts& arrived);

  BudgetKeeper& keeper_;
  GradAccumulator& accumulator_;
  Window& window_;
  std::shared_ptr<const dispatch::ScopeSettings> scope_;
  ForwardPass forward_;
  Tree batch_;
  std::vector<Piece> done_;
};

}  // namespace stoker::engine
