#include "stoker/engine/budget_executor.h"

#include <c10/core/GradMode.h>

#include "stoker/engine/budgeted_step.h"

namespace stoker::engine {

/// The plan and the limit, for a forward pass of the user's own loop.
class BudgetScope {
 public:
  /// Writes to `bytes_left`, if there is one, what the pass leaves for backward.
  BudgetScope(BudgetKeeper& keeper, memory::Limit limit, std::shared_ptr<int64_t> bytes_left)
      : hooks_(keeper.offload().begin_pass(keeper.plan().recomputed_blocks)),
        device_(keeper.train_state().device),
        gauge_(std::make_unique<memory::Gauge>(device_, limit)),
        bytes_left_(std::move(bytes_left)) {}

  ~BudgetScope() {
    if (bytes_left_) *bytes_left_ = std::max<int64_t>(gauge_->bytes(), 0);
  }

  BudgetScope(const BudgetScope&) = delete;
  BudgetScope& operator=(const BudgetScope&) = delete;

  void before_backward() {
    gauge_->check();
    hooks_->make_room();
    hooks_->count_blocks_anew();
  }

  void count_anew(memory::Limit limit) {
    gauge_.reset();  // The old limit must be lifted first.
    gauge_ = std::make_unique<memory::Gauge>(device_, limit);
  }

 private:
  std::unique_ptr<memory::PlannedHooks> hooks_;
  at::Device device_;
  std::unique_ptr<memory::Gauge> gauge_;
  std::shared_ptr<int64_t> bytes_left_;
};

ForwardPass BudgetExecutor::pass_of(const Forward& forward) const {
  return [&](const Tree& piece) { return outcome_of(forward, piece, context_.precision); };
}

memory::Limit BudgetExecutor::limit(int64_t other_bytes) const {
  return keeper_.limit(context_.optimizer->parameters(), other_bytes);
}

Outcome BudgetExecutor::run(const Tree& batch, const Forward& forward,
                            GradAccumulator& accumulator) {
  strategy_.seed_ranks();
  return BudgetedStep(keeper_, accumulator, context_.scope, pass_of(forward)).run(batch);
}

const TrainingPlan& BudgetExecutor::plan_for(const Tree& batch, const Forward& forward,
                                             GradAccumulator& accumulator) {
  const Window::InPlace in_place(accumulator.window());
  const auto on_gpu = context_.on_gpu();
  keeper_.plan_for(context_.prepare(batch), pass_of(forward));
  return keeper_.plan();
}

Tree BudgetExecutor::evaluate(const Tree& batch, const Forward& forward) {
  std::optional<Tree> output = try_to_evaluate(batch, forward);
  return output ? *std::move(output) : evaluate_offloaded(batch, forward);
}

void BudgetExecutor::evaluate_in_pieces(const Tree& batch, const Forward& forward, UsePiece use) {
  if (!context_.config.split_batch || rows_of(batch) < 2)
    return use(batch, evaluate(batch, forward));
  int64_t size = plan()->splits_batch ? plan()->batch_size : rows_of(batch);
  for (int64_t first = 0; first < rows_of(batch);) {
    const Tree piece = piece_of(batch, first, size);
    const int64_t rows = rows_of(piece);
    const std::optional<Tree> output =
        rows > 1 ? try_to_evaluate(piece, forward) : evaluate(piece, forward);
    if (output) {
      use(piece, *output);
      first += rows;
    } else {
      size = (rows + 1) / 2;
    }
  }
}

std::optional<Tree> BudgetExecutor::try_to_evaluate(const Tree& batch, const Forward& forward) {
  memory::ForwardSnapshot snapshot(keeper_.train_state());
  try {
    Tree output;
    memory::Gauge gauge(context_.device, limit(bytes_in(batch)));
    context_.host().attempt([&] { snapshot.watch([&] { output = forward(batch); }); });
    gauge.check();
    return output;
  } catch (const c10::OutOfMemoryError&) {
    snapshot.restore();
  }
  keeper_.offload().end_pass();
  memory::release_cached_memory(context_.device);
  return std::nullopt;
}

Tree BudgetExecutor::evaluate_offloaded(const Tree& batch, const Forward& forward) {
  ++offloaded_evaluations_;
  if (context_.device.is_cpu()) {
    const allocator::SpillGuard on_disk(&keeper_.offload().store()->spill());
    return forward(batch);
  }
  Tree output;
  try {
    keeper_.offload().place({.offload_optimizer = true, .offload_weights = true});
    const int64_t budget = keeper_.budget_bytes();
    const int64_t room = budget - keeper_.train_state().resident_bytes() - bytes_in(batch);
    memory::Gauge gauge(context_.device, memory::Limit{room, budget});
    output = forward(batch);
    gauge.check();
  } catch (...) {
    keeper_.place_tensors();
    throw;
  }
  keeper_.place_tensors();
  return output;
}

std::shared_ptr<BudgetScope> BudgetExecutor::enter_scope() {
  if (!scope_.expired()) return nullptr;
  auto scope = std::make_shared<BudgetScope>(
      keeper_, limit(0), c10::GradMode::is_enabled() ? bytes_left_by_scope_ : nullptr);
  scope_ = scope;
  return scope;
}

void BudgetExecutor::backward(Work pass) {
  std::optional<memory::Gauge> gauge;
  if (const std::shared_ptr<BudgetScope> scope = scope_.lock()) {
    scope->before_backward();
  } else {
    gauge.emplace(context_.device, limit(std::exchange(*bytes_left_by_scope_, 0)));
  }
  pass();
}

void BudgetExecutor::optimizer_step(Work step) {
  allocator::Spill* const spill = keeper_.prepare_update();
  const allocator::pool::Unmetered never_halfway;
  const allocator::SpillGuard with_the_state(spill);
  std::optional<dispatch::Scope> without_fetching;
  if (plan()->offload_optimizer) without_fetching.emplace(nullptr);
  step();
}

void BudgetExecutor::after_update() {
  if (const std::shared_ptr<BudgetScope> scope = scope_.lock()) scope->count_anew(limit(0));
}

void BudgetExecutor::describe(Report& report) const {
  std::string state = plan()->reason + describe_recoveries(keeper_.recoveries());
  if (offloaded_evaluations_ > 0) {
    state += c10::str(" Offloaded ", offloaded_evaluations_, " evaluations that did not fit.");
  }
  report.features.push_back({"memory budget", std::move(state)});
  if (const auto* store = keeper_.offload().store_if_used(); store && plan()->offloads()) {
    report.features.push_back({"offload", store->describe_traffic()});
  }
}

}  // namespace stoker::engine
