#pragma once

// The training step, for a loop of your own. docs/accelerator.md is its manual.

#include <torch/nn/modules/container/any_value.h>

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "stoker/averages.h"
#include "stoker/core/host.h"
#include "stoker/data.h"
#include "stoker/memory.h"
#include "stoker/precision.h"
#include "stoker/report.h"

namespace stoker {

namespace engine {
struct Engine;
class EpochIterator;
class Scope;
}  // namespace engine

/// Returns a mean loss, {mean loss, count}, or a dict with "loss" and perhaps "count".
using Forward = std::function<Tree(const Tree& batch)>;

/// docs/accelerator.md describes each option.
struct AcceleratorConfig {
  OptionValue dtype;
  bool kernels = true;
  OptionValue compile = "auto";
  std::string compile_mode = "max-autotune";
  int64_t grad_accum_steps = 1;
  std::optional<double> max_grad_norm;
  bool gradient_checkpointing = false;
  OptionValue memory_budget;
  bool split_batch = false;
  std::optional<std::string> scheduler_interval;
  bool deterministic = false;
  bool channels_last = true;
  bool turbo_dataloader = true;
  OptionValue num_workers = -1;
  int64_t prefetch_factor = 4;
  std::optional<bool> tf32;
  std::optional<bool> cudnn_benchmark;
  OptionValue distributed = "auto";
  OptionValue mesh;
  OptionValue partition_rules;
  bool fused_optimizer = true;
  bool verbose = true;
  std::optional<std::string> spill_dir;
  OptionValue shard_data = "auto";
  double distributed_timeout = 600;

  static const OptionTable<AcceleratorConfig>& options();
  void check_together() const;

  /// Throws c10::ValueError for a value that is invalid.
  void validate() const;
};

/// The optional companions of an Accelerator. They must outlive it.
struct Attachments {
  SchedulerRef scheduler;
  EMA* ema = nullptr;
  std::optional<at::Device> device;  ///< By default, the best one present.
  std::shared_ptr<Host> host = std::make_shared<Host>();
  /// Scales the loss in any precision. Without it, fp16 is scaled with the defaults.
  std::optional<LossScaleConfig> loss_scale;
  BatchesRef loader;
  /// Why the host cannot compile this model, if it cannot.
  std::optional<std::string> obstacle_to_compiling =
      "only Python's Accelerator and Trainer have torch.compile";
};

/// The batches of one epoch, for a range-based `for`.
class Epoch {
 public:
  class Iterator {
   public:
    explicit Iterator(engine::EpochIterator& epochs) : epochs_(&epochs) { ++*this; }

    const Tree& operator*() const { return batch_; }
    bool operator==(std::default_sentinel_t /*end*/) const { return is_at_end_; }
    Iterator& operator++();

   private:
    engine::EpochIterator* epochs_;
    Tree batch_;
    bool is_at_end_ = false;
  };

  explicit Epoch(engine::EpochIterator& epochs);
  ~Epoch();
  Epoch(const Epoch&) = delete;
  Epoch& operator=(const Epoch&) = delete;

  Iterator begin() const { return Iterator(*epochs_); }
  static std::default_sentinel_t end() { return {}; }

 private:
  engine::EpochIterator* epochs_;
};

/// Runs training steps of a model and its optimizer on Stoker's tuned path.
///
///     stoker::Accelerator accelerator(model, optimizer, {.grad_accum_steps = 4});
///     accelerator.step({inputs, labels}, [&](const stoker::Tree& batch) {
///       return torch::nn::functional::cross_entropy(model->forward(batch[0]), batch[1]);
///     });
///
/// A *window* is the micro-batches whose gradients accumulate into one update. Any exception from
/// `step`, `backward`, `update` or `flush` discards the open window and leaves the Accelerator
/// usable. One thread at a time may use it.
class Accelerator {
 public:
  using Forward = stoker::Forward;

  /// Stoker's kernels, precision and memory plan, on this thread, for as long as it lives.
  class [[nodiscard]] Scope {
   public:
    explicit Scope(Accelerator& accelerator);

   private:
    std::shared_ptr<engine::Scope> scope_;
  };

  /// Moves the model to the device. Throws, with nothing changed, if the arguments do not fit.
  Accelerator(ModelRef model, OptimizerRef optimizer, AcceleratorConfig config = {},
              Attachments attachments = {});
  Accelerator(Accelerator&&) noexcept;
  Accelerator& operator=(Accelerator&&) noexcept;
  ~Accelerator();

  /// Forward and backward on one micro-batch, then the update if that fills the window.
  /// Returns the loss: detached, unscaled, 0-dimensional and at least fp32.
  at::Tensor step(const Tree& batch, const Forward& forward);

  /// The first half of `step`, for a mean loss that was computed inside `scope()`.
  void backward(const at::Tensor& loss, double count = 1, bool retain_graph = false);

  /// The second half: updates weights, schedule and EMA, if the window is full. With no `backward`
  /// since the last call, it takes the gradients of another Accelerator's, as a second optimizer on
  /// one loss needs. Those of a plain backward pass are refused.
  void update();

  /// Updates on whatever the window holds. Of several ranks, each waits here for all, and meanwhile
  /// joins the updates of any that have more batches.
  void flush();

  /// Drops whatever the window holds, and what its passes did to the model's buffers.
  void discard();

  /// Flushes, and steps a scheduler whose interval is the epoch.
  void end_epoch();

  /// One epoch of the loader. It goes on from a position that was just loaded. Its last batch
  /// closes a short window, and its end calls `end_epoch`.
  Epoch dataloader();

  /// Epochs that are complete.
  int64_t epoch() const;

  /// Writes the whole training state, an open window too, as a checkpoint. With `background`, it
  /// returns as soon as it has a copy; a failure is then printed, and `wait_for_save` throws it.
  void save(const Path& directory, bool background = false);
  void wait_for_save();

  /// Restores a checkpoint, or the newest in a run's directory. Changes nothing if it throws.
  void load(const Path& directory);

  /// Adds an object to what is saved and loaded. It must outlive the Accelerator, and have
  /// `State state_dict()` and `load_state_dict(const State&)`, as an Accelerator does. A checkpoint
  /// that lacks it is refused, or unless it is `required`, only warns.
  template <class Object>
  void register_state(const std::string& name, Object& object, bool required = true) {
    register_state(name, Stateful::of(object), required);
  }
  void register_state(const std::string& name, Stateful&& object, bool required);

  /// What `save` writes, with live tensors.
  State state_dict();
  void load_state_dict(const State& state);

  /// For any other code, such as evaluation.
  Scope scope() { return Scope(*this); }

  /// `forward` on a batch, in the scope and without gradients. If that does not fit the
  /// `memory_budget`, it is undone and run again with more offloaded.
  Tree evaluate(const Tree& batch, const Forward& forward);

  /// Measures this batch and plans for the `memory_budget`, as the first `step` does. A loop that
  /// calls `backward` itself has a provisional plan until it calls this.
  const TrainingPlan& plan_for(const Tree& batch, const Forward& forward);

  /// Null without a budget.
  const TrainingPlan* plan() const;

  Report report() const;

  // The same calls serve one process and many.

  bool is_main_process() const { return rank() == 0; }
  int64_t rank() const;
  int64_t world_size() const;

  /// Among the ranks that take different samples. Others work on one batch together.
  int64_t data_rank() const;
  int64_t data_ranks() const;

  /// Each tensor's rows from all ranks, in the loader's order. A single number is one row. A rank
  /// that has run out of batches adds none.
  Tree gather_for_metrics(const Tree& tree);

  /// A copy of the whole model's state dict, on the CPU. Every rank must ask.
  State full_state_dict();

  /// By this rank so far, for each group of ranks.
  std::map<std::string, int64_t> bytes_sent() const;

  Model& model() const;
  Optimizer& optimizer() const;
  const AcceleratorConfig& config() const;
  at::Device device() const;
  const Precision& precision() const;

  // A GPU skips an update by itself, so these four wait to learn whether it has skipped the latest.

  int64_t updates() const;
  int64_t skipped() const;

  /// Of the latest window's mean gradient, before clipping. Nothing before the first.
  std::optional<double> grad_norm() const;

  /// Null if the loss is not scaled.
  DynamicLossScale* loss_scale();

  /// What the latest step's forward function returned, detached.
  const Tree& last_output() const;

  /// The parts behind this facade, for code within Stoker.
  engine::Engine& engine() const { return *engine_; }

 private:
  std::unique_ptr<engine::Engine> engine_;
};

// Planning without training. Neither function leaves a trace in the weights, the gradients, the
// buffers or the random state, and neither needs the memory that it predicts.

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

/// The hardware, and what Stoker would use on it with the default options.
Report system_info();

}  // namespace stoker

// `Sequential` and `AnyModule` erase their arguments' types, so no conversion can take place there.
// These hand them a leaf as its tensor, so that `model->forward(batch[0])` serves every module.

template <>
inline torch::nn::AnyValue::AnyValue(const stoker::Tree& value)
    : AnyValue(value.as<at::Tensor>() ? AnyValue(value.tensor()) : AnyValue(stoker::Tree(value))) {}

template <>
inline torch::nn::AnyValue::AnyValue(stoker::Tree& value) : AnyValue(std::as_const(value)) {}
