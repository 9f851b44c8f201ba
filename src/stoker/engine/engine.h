#pragma once

#include "stoker/engine/epoch_iterator.h"

namespace stoker::engine {

/// The parts of a training run, wired together, and the step through them. Each part is handed
/// those above it that it needs. `Accelerator` is the facade over this.
struct Engine {
  /// Joins the other ranks, and puts the model in its place.
  explicit Engine(Context given);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  // Accelerator gives the contracts of these three.
  at::Tensor step(const Tree& batch, const Forward& forward);
  void backward(const Loss& loss, bool retain_graph);
  void update();

  Context context;
  UpdateTracker tracker;
  std::unique_ptr<distributed::Strategy> strategy;  ///< One process, or a mesh.
  data::Cursor cursor;                              ///< The run's place in its training data.
  std::unique_ptr<StepExecutor> executor;           ///< Direct, or within a budget.
  GradAccumulator accumulator;
  Updater updater;
  Checkpointer checkpointer;
  EpochIterator epochs;
  Tree last_output;
};

/// Waits for any update that a GPU is still making.
Report describe(Engine& engine);

/// The engine's kernels, precision, memory plan and mesh, around code that is not a `step`.
class [[nodiscard]] Scope {
 public:
  explicit Scope(Engine& engine);

 private:
  profile::Lap lap_;
  dispatch::AppliedGpuSettings on_gpu_;
  dispatch::Scope tuned_;
  std::shared_ptr<BudgetScope> within_budget_;
  std::shared_ptr<distributed::MeshMode::Scope> on_mesh_;
};

}  // namespace stoker::engine
