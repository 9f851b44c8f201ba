#include "stoker/engine/budgeted_step.h"

#include <c10/util/ScopeExit.h>

#include "stoker/dispatch/graph.h"
#include "stoker/ops/deferred.h"

namespace stoker::engine {

Outcome BudgetedStep::run(const Tree& batch) {
  batch_ = batch;
  if (keeper_.needs_plan(window_.parameters())) keeper_.plan_for(batch, forward_);
  run_in_pieces(batch, {}, /*failures=*/0);
  return join(done_);
}

void BudgetedStep::run_in_pieces(const Tree& rows, const GradientCounts& earlier, int failures) {
  const int64_t count = rows_of(rows);
  int64_t first = 0;
  do {
    const TrainingPlan& plan = keeper_.plan();  // A piece may have changed it.
    const int64_t size = plan.splits_batch ? plan.batch_size : count;
    run_piece(piece_of(rows, first, size), earlier, failures);
    first += size;
  } while (first < count);
}

void BudgetedStep::run_piece(const Tree& piece, const GradientCounts& earlier, int failures) {
  const memory::TrainState& state = keeper_.train_state();
  GradientCounts arrived;
  std::vector<memory::Version> versions;
  for (const at::Tensor& tensor : piece.tensors()) versions.emplace_back(tensor);
  std::string cause;
  {
    memory::ForwardSnapshot snapshot(state);
    try {
      state.host->attempt(
          [&] { done_.push_back({rows_of(piece), attempt(piece, snapshot, earlier, arrived)}); });
      return;
    } catch (const c10::OutOfMemoryError& error) {
      cause = error.what_without_backtrace();
    }
    snapshot.restore();
  }
  TORCH_CHECK_WITH(OutOfMemoryError, std::ranges::all_of(versions, &memory::Version::is_current),
                   cause,
                   ". It cannot be run again, since the forward function has changed the "
                   "batch in place; change a copy");
  if (window_.micro_batches() == 0 && done_.empty() && failures == 0) {
    window_.close();  // Nothing else is in the gradients, so the piece can start from scratch.
    for (const at::Tensor& weight : window_.parameters())
      arrived.erase(weight.unsafeGetTensorImpl());
  }
  for (const auto& [leaf, count] : earlier) arrived[leaf] = std::max(arrived[leaf], count);
  keeper_.recover(batch_, forward_, failures + 1, cause);
  run_in_pieces(piece, arrived, failures + 1);
}

Outcome BudgetedStep::attempt(const Tree& piece, memory::ForwardSnapshot& snapshot,
                              const GradientCounts& earlier, GradientCounts& arrived) {
  int64_t other_bytes = bytes_in(batch_);
  for (const Piece& done : done_) other_bytes += bytes_in(done.outcome.output);
  memory::OffloadManager& offload = keeper_.offload();
  auto forward_hooks = offload.begin_pass(keeper_.plan().recomputed_blocks);
  memory::Gauge gauge(keeper_.train_state().device,
                      keeper_.limit(window_.parameters(), other_bytes));
  const auto end_pass = c10::make_scope_exit([&] { offload.end_pass(); });

  const uint64_t first_node = dispatch::next_node();
  Outcome outcome;
  {
    const dispatch::Scope tuned(scope_);
    snapshot.watch([&] { outcome = forward_(piece); });
  }
  std::exchange(forward_hooks, nullptr)->make_room();
  gauge.check();

  // A reentrant checkpoint hides its weights from the graph, and the graph may reach other models.
  std::vector<at::Tensor> leaves = dispatch::leaves_of(outcome.loss.mean);
  leaves.insert(leaves.end(), window_.parameters().begin(), window_.parameters().end());
  const dispatch::GradientHooks hooks(
      leaves,
      [&](size_t i) {
        const auto had = earlier.find(leaves[i].unsafeGetTensorImpl());
        if (had == earlier.end() || arrived[had->first] >= had->second) return true;
        ++arrived[had->first];
        return false;
      },
      [&](size_t i) { ++arrived[leaves[i].unsafeGetTensorImpl()]; });
  auto release =
      c10::make_scope_exit([&] { dispatch::release_graph(outcome.loss.mean, first_node); });
  accumulator_.backward(outcome.loss);
  release.release();
  // Logits that outlive the pass would cost the update a copy of their weight, beyond the budget.
  ops::store_deferred_since(first_node);
  gauge.check();
  outcome.loss.mean = outcome.loss.mean.detach();
  return outcome;
}

}  // namespace stoker::engine
