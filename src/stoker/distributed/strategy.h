#pragma once

#include <map>

#include "stoker/checkpoint/checkpoint.h"
#include "stoker/data/cursor.h"
#include "stoker/dispatch/graph.h"
#include "stoker/distributed/mesh_mode.h"
#include "stoker/memory/train_state.h"

namespace stoker::distributed {

/// How a run is spread over processes. This class is the strategy of a single process, for which
/// nearly every method has nothing to do; MeshStrategy is that of several.
class Strategy {
 public:
  using Work = c10::function_ref<void()>;
  using Parameters = std::span<const at::Tensor>;
  using Norm = std::function<double(Parameters with_gradients)>;

  /// This rank's gradients at the end of an accumulation window.
  struct Gradients {
    Parameters parameters;
    double count;  ///< What the window's losses were means over, in all.
    double scale;  ///< Turns the gradients into this rank's mean.
    bool has_batches;
  };

  explicit Strategy(memory::TrainState state) : state_(std::move(state)) {}
  virtual ~Strategy() = default;
  Strategy(const Strategy&) = delete;
  Strategy& operator=(const Strategy&) = delete;

  virtual int64_t rank() const { return 0; }
  virtual int64_t world_size() const { return 1; }
  bool is_main_process() const { return rank() == 0; }

  /// Among the ranks that take different samples.
  virtual int64_t data_rank() const { return 0; }
  virtual int64_t data_ranks() const { return 1; }

  // Collectives. Every rank must call them in the same order, and under the same `name`. A rank
  // that waits in one joins any update that the others make meanwhile.

  void barrier(const char* name) { all_reduce_max(name, 0); }
  virtual double all_reduce_max(const char* /*name*/, double value) { return value; }
  virtual std::vector<State> all_gather_object(const char* /*name*/, const State& mine) {
    return {mine};
  }

  /// The rows of the ranks that have different samples. One that has run out of batches gives none.
  virtual Tree all_gather_rows(const Tree& rows) { return rows; }

  /// All the ranks, for this thread and for the one that writes checkpoints.
  virtual checkpoint::RankGroup group(const char* /*name*/) { return {}; }
  virtual checkpoint::RankGroup writer_group() const { return {}; }

  // Data and randomness.

  /// Gives the ranks different random numbers, the first time that it is called.
  virtual void seed_ranks() {}

  /// This rank's next batch, which `read` takes from the cursor.
  virtual std::optional<Tree> next_batch(data::Cursor& /*cursor*/,
                                         c10::function_ref<std::optional<Tree>()> read) {
    return read();
  }

  // The forward and backward passes.

  /// Before each step. `loss_of_batch` is a forward pass that it may run to learn about the model.
  virtual void inspect_batch(const Tree& /*batch*/,
                             c10::function_ref<at::Tensor()> /*loss_of_batch*/,
                             double /*tolerance*/) {}

  /// The model sees whole weights while the first result lives, and shards again while the second
  /// does.
  virtual std::shared_ptr<MeshMode::Scope> enter_forward() { return nullptr; }
  virtual std::shared_ptr<MeshMode::Pause> use_shards() { return nullptr; }

  /// While the result lives, gradients are all-reduced as they come. It is for a window's last
  /// backward pass, when no code of the user's can edit them before the update.
  virtual std::unique_ptr<dispatch::GradientHooks> overlap_all_reduce(Parameters /*parameters*/) {
    return nullptr;
  }

  virtual void backward(Work run) { run(); }

  /// Whether other ranks need this one's backward pass even if its batch counts for nothing.
  virtual bool needs_every_backward() const { return false; }

  /// The count whose gradient has weight 1, if the ranks must agree on one.
  virtual std::optional<double> unit_count(double /*count*/) { return std::nullopt; }

  // The update.

  /// Sets what this rank does when any rank's window is full. It must call `all_reduce_gradients`.
  void set_update(std::function<void()> update) { update_ = std::move(update); }
  virtual void request_update() { update_(); }

  /// Returns the factor that makes the gradients the mean over all ranks, or nothing if there is to
  /// be no update.
  virtual std::optional<double> all_reduce_gradients(const Gradients& own) {
    if (own.scale > 0) return own.scale;
    // A differentially private optimizer adds its noise even to an empty batch.
    return state_.optimizer->holds_gradients() ? std::optional(1.0) : std::nullopt;
  }

  virtual void discard_gradients() {}

  /// Gives the whole model's gradient norm. Empty if this rank has every gradient.
  virtual Norm global_norm() { return {}; }

  // Saving and reporting.

  /// Null if no weight is split.
  virtual const Placement* placement() const { return nullptr; }

  /// For a state whose tensors go by the weights' names, and are split as those are.
  virtual Stateful with_shards(Stateful object) const { return object; }

  /// Makes a single process's parts those of this rank.
  virtual void adapt_checkpoint(checkpoint::Parts& /*parts*/) {}

  /// A copy of the model's state dict on the CPU, with its shards joined.
  virtual State full_state_dict() { return state_.model->state_dict().snapshot(); }

  virtual std::map<std::string, int64_t> bytes_sent() const { return {}; }
  virtual std::optional<std::string> describe() const { return std::nullopt; }

 protected:
  memory::TrainState state_;
  std::function<void()> update_;
};

}  // namespace stoker::distributed
