#pragma once

#include "stoker/distributed/strategy.h"
#include "stoker/engine/buffer_snapshot.h"
#include "stoker/engine/context.h"
#include "stoker/engine/loop_checker.h"
#include "stoker/engine/update_tracker.h"

namespace stoker::engine {

/// Runs each micro-batch's backward pass into the accumulation window, weighted by its count and
/// multiplied by the loss scale, and knows when the window is full.
class GradAccumulator {
 public:
  /// Lasts from before a micro-batch's forward pass until it is committed.
  class [[nodiscard]] MicroBatch {
   public:
    explicit MicroBatch(GradAccumulator& accumulator);

   private:
    Window::InPlace in_place_;
  };

  GradAccumulator(const Context& context, distributed::Strategy& strategy, UpdateTracker& tracker);

  /// It may be called for each piece of a micro-batch.
  void backward(const Loss& loss, bool retain_graph = false);

  /// Counts the micro-batch of a `step`, whose forward function gave `output`.
  void commit_step(const Tree& batch, const Tree& output, double count);

  /// Counts one that has no samples, for a rank that has no batch while others have.
  void commit_empty();

  // For a loop that calls `backward` and `update` itself. Each throws if that loop is one that
  // would train wrongly.

  void check_before_backward() const { checker_.before_backward(*window_, capacity_); }
  void commit_backward(double count);

  /// Takes as a micro-batch any gradients that another Accelerator's backward pass has left.
  void adopt_others_gradients();

  bool is_open() const { return window_->micro_batches() > 0; }
  bool is_full() const { return ends_epoch_ || window_->micro_batches() >= capacity_; }
  bool is_next_last() const { return ends_epoch_ || window_->micro_batches() + 1 >= capacity_; }

  /// Whether the next micro-batch is to close the window, however short that is.
  void set_ends_epoch(bool ends_epoch) { ends_epoch_ = ends_epoch; }
  void set_capacity(int64_t micro_batches) { capacity_ = micro_batches; }

  /// Whether batches are weighed against each other in an update.
  bool weighs_batches() const { return capacity_ > 1 || strategy_.data_ranks() > 1; }

  /// Keeps the gradients safe until the next micro-batch.
  void hold_gradients();

  // The ways in which a window ends: after its update, after one that was skipped, and after an
  // error. The last two put the model's buffers back.
  void close();
  void undo_non_finite();
  void discard();

  /// Whether the latest scaled loss reached tensors that another optimizer steps.
  bool has_other_leaves() const { return !other_leaves_.empty(); }

  /// Of the latest micro-batch.
  double last_count() const { return last_count_; }

  Window& window() { return *window_; }
  BufferSnapshot& buffers() { return buffers_; }

  /// Adds its entries to a dict, and reads them from that.
  void save_into(State& state);
  void load_from(const State& state);

 private:
  double weigh(double count);
  void commit(double count);

  const Context& context_;
  distributed::Strategy& strategy_;
  UpdateTracker& tracker_;
  std::shared_ptr<Window> window_;
  BufferSnapshot buffers_;
  LoopChecker checker_;
  GuessedCounts guessed_counts_;
  std::vector<at::Tensor> other_leaves_;
  int64_t capacity_;
  bool ends_epoch_ = false;
  double last_count_ = 1;
};

}  // namespace stoker::engine
