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

/// Runs the model on a batch. It returns a mean loss, `Tree{mean loss, count}`, or a dict with
/// "loss" and perhaps "count". The count is the batch's weight in gradient accumulation: by default
/// its samples, or for a dict with "labels", the labels that are not ignored.
using Forward = std::function<Tree(const Tree& batch)>;

/// The options of an Accelerator. docs/accelerator.md describes each in full.
struct AcceleratorConfig {
  /// The precision: a type such as "bf16", "auto", or a policy. By default the model's own.
  OptionValue dtype;
  bool kernels = true;           ///< Whether ops run Stoker's kernels in place of torch's.
  OptionValue compile = "auto";  ///< For Python's torch.compile. C++ refuses `true`.
  std::string compile_mode = "max-autotune";  ///< The mode of torch.compile.
  int64_t grad_accum_steps = 1;               ///< Micro-batches for each optimizer update.
  /// Clips the global L2 norm of the gradients, and 0 turns that off. By default it is 1 for Adam,
  /// RMSProp, Adafactor, Lion and Muon, and other optimizers are not clipped.
  std::optional<double> max_grad_norm;
  bool gradient_checkpointing = false;  ///< Recomputes each `block` in the backward pass.
  OptionValue memory_budget;            ///< Bytes, a size such as "6GiB", or a share such as "80%".
  /// Lets a memory plan run a batch in pieces. The loss must be a mean over independent samples.
  bool split_batch = false;
  /// When a scheduler steps: "update" or "epoch".
  std::optional<std::string> scheduler_interval;
  bool deterministic = false;    ///< On a GPU, uses deterministic algorithms and no autotuning.
  bool channels_last = true;     ///< Whether convolutions may keep activations channels-last.
  bool turbo_dataloader = true;  ///< Whether Stoker may change how a loader is read.
  OptionValue num_workers = -1;  ///< A number, "auto", or -1 to keep the loader's own.
  int64_t prefetch_factor = 4;   ///< Batches that each worker has ready.
  /// Allows TF32 on a GPU. By default it is on if `dtype` asks for anything faster than fp32.
  std::optional<bool> tf32;
  std::optional<bool> cudnn_benchmark;  ///< cuDNN's autotuning. By default as torch has it.
  /// Whether to train as one rank of a job. "auto" does under torchrun or srun.
  OptionValue distributed = "auto";
  OptionValue mesh;  ///< The device mesh, such as "dp:2,tp:2". By default all ranks are "dp".
  OptionValue partition_rules;  ///< For tensor parallelism, such as "q_proj -> tp,None".
  bool fused_optimizer = true;  ///< Whether clipping, the optimizer and the EMA are fused.
  bool verbose = true;  ///< Prints a summary after the first update, and a Trainer's progress.
  std::optional<std::string> spill_dir;  ///< The directory for tensors offloaded to disk.
  OptionValue shard_data = "auto";       ///< Whether the ranks divide one loader's batches.
  double distributed_timeout = 600;      ///< Seconds that a rank waits for the others.

  /// @cond internal
  static const OptionTable<AcceleratorConfig>& options();
  void check_together() const;
  /// @endcond

  /// Throws c10::ValueError for a value that is invalid.
  void validate() const;
};

/// The optional companions of an Accelerator. The scheduler and the EMA must outlive it.
struct Attachments {
  SchedulerRef scheduler;            ///< Stepped after each update, or each epoch.
  EMA* ema = nullptr;                ///< Moved with each update.
  std::optional<at::Device> device;  ///< By default, the best one present.

  /// @cond internal
  std::shared_ptr<Host> host = std::make_shared<Host>();
  /// @endcond
  /// Scales the loss in any precision. Without it, fp16 is scaled with the defaults.
  std::optional<LossScaleConfig> loss_scale;
  BatchesRef loader;  ///< The batches that `Accelerator::dataloader` gives.

  /// @cond internal
  /// Why the host cannot compile this model, if it cannot.
  std::optional<std::string> obstacle_to_compiling =
      "only Python's Accelerator and Trainer have torch.compile";
  /// @endcond
};

/// The batches of one epoch, for a range-based `for`. `Accelerator::dataloader` returns one.
class Epoch {
 public:
  /// @cond internal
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
  /// @endcond

  /// Reads the first batch. An Epoch can be gone through once.
  Iterator begin() const { return Iterator(*epochs_); }

  /// Equals an iterator that has passed the last batch.
  static std::default_sentinel_t end() { return {}; }

 private:
  engine::EpochIterator* epochs_;
};

/// Runs training steps of a model and its optimizer: the forward and backward passes, gradient
/// accumulation, clipping and the update.
///
///     stoker::Accelerator accelerator(model, optimizer, {.grad_accum_steps = 4});
///     accelerator.step({inputs, labels}, [&](const stoker::Tree& batch) {
///       return torch::nn::functional::cross_entropy(model->forward(batch[0]), batch[1]);
///     });
///
/// An *accumulation window* is the `grad_accum_steps` micro-batches of one update. Any exception
/// from `step`, `backward`, `update` or `flush` discards the gradients of the open window and
/// leaves the Accelerator usable. One thread at a time may use it.
class Accelerator {
 public:
  /// The type of a forward function.
  using Forward = stoker::Forward;

  /// While it lives, code on this thread has Stoker's kernels, precision and memory plan.
  class [[nodiscard]] Scope {
   public:
    /// The same as `accelerator.scope()`.
    explicit Scope(Accelerator& accelerator);

   private:
    std::shared_ptr<engine::Scope> scope_;
  };

  /// Moves the model to the device. The optimizer must outlive the Accelerator. Throws
  /// c10::ValueError or c10::TypeError, with nothing changed, if the arguments do not fit.
  Accelerator(ModelRef model, OptimizerRef optimizer, AcceleratorConfig config = {},
              Attachments attachments = {});

  /// @cond internal
  Accelerator(Accelerator&&) noexcept;
  Accelerator& operator=(Accelerator&&) noexcept;
  ~Accelerator();
  /// @endcond

  /// Runs the forward and backward passes on one micro-batch, and updates the weights after every
  /// `grad_accum_steps` of them. Returns the loss: detached, unscaled, 0-dimensional and at least
  /// fp32.
  at::Tensor step(const Tree& batch, const Forward& forward);

  /// Runs the backward pass of a mean loss that was computed inside `scope()`. `count` is the
  /// micro-batch's weight in gradient accumulation. Call `update` after it.
  void backward(const at::Tensor& loss, double count = 1, bool retain_graph = false);

  /// Clips, and steps the optimizer, schedule and EMA, once `grad_accum_steps` micro-batches have
  /// accumulated. With no `backward` since the last call, it takes the gradients of another
  /// Accelerator's, as a second optimizer on one loss needs. Those of a plain backward pass are
  /// refused.
  void update();

  /// Updates on the gradients accumulated so far, however few. Of several ranks, each waits here
  /// for all, and meanwhile joins the updates of any that have more batches.
  void flush();

  /// Drops the gradients accumulated so far, and undoes what their passes did to the model's
  /// buffers.
  void discard();

  /// Flushes, and steps a scheduler whose interval is the epoch.
  void end_epoch();

  /// One epoch of the loader. After `load`, it goes on from the saved position. Its last batch ends
  /// gradient accumulation with an update, and its end calls `end_epoch`.
  Epoch dataloader();

  /// The number of complete epochs.
  int64_t epoch() const;

  /// Writes the whole training state, accumulated gradients too, as a checkpoint. It is atomic.
  /// With `background`, it returns as soon as it has a copy; a failure is then printed, and
  /// `wait_for_save` throws it.
  void save(const Path& directory, bool background = false);

  /// Waits for any save in the background, and throws its failure.
  void wait_for_save();

  /// Restores a checkpoint, or the newest in a run's directory. Changes nothing if it throws.
  void load(const Path& directory);

  /// Adds an object to what is saved and loaded. It must outlive the Accelerator, and have `State
  /// state_dict()` and `load_state_dict(const State&)`, as an Accelerator does. Loading a
  /// checkpoint that lacks it throws if it is `required`, and else warns.
  template <class Object>
  void register_state(const std::string& name, Object& object, bool required = true) {
    register_state(name, Stateful::of(object), required);
  }

  /// Adds state that a pair of functions save and restore.
  void register_state(const std::string& name, Stateful&& object, bool required);

  /// What `save` writes, with live tensors and not copies.
  State state_dict();

  /// Restores what `state_dict` returned.
  void load_state_dict(const State& state);

  /// Gives other code, such as evaluation, Stoker's kernels, precision and memory plan for as long
  /// as the result lives.
  Scope scope() { return Scope(*this); }

  /// Runs `forward` on a batch, inside `scope()` and without gradients. If that does not fit the
  /// `memory_budget`, it is undone and run again with more offloaded.
  Tree evaluate(const Tree& batch, const Forward& forward);

  /// Measures this batch and plans for the `memory_budget`, as the first `step` does. A loop that
  /// calls `backward` itself has a provisional plan until it calls this.
  const TrainingPlan& plan_for(const Tree& batch, const Forward& forward);

  /// The memory plan in force. Null without a `memory_budget`.
  const TrainingPlan* plan() const;

  /// What is on, what fell back to torch and why, and where the time went.
  Report report() const;

  // The same calls serve one process and many.

  /// Whether this is rank 0, as a single process is.
  bool is_main_process() const { return rank() == 0; }

  /// This process's number in the job, from 0.
  int64_t rank() const;

  /// The number of processes in the job.
  int64_t world_size() const;

  /// This rank's place among the `data_ranks`.
  int64_t data_rank() const;

  /// The number of ranks that take different samples. Tensor- and sequence-parallel ranks work on
  /// one batch together, and count once.
  int64_t data_ranks() const;

  /// All-gathers each tensor along its first dimension, in the loader's order. A single number is
  /// one row. A rank that has run out of batches adds none.
  Tree gather_for_metrics(const Tree& tree);

  /// A copy of the whole model's state dict on the CPU, with any shards joined. Every rank must
  /// call it.
  State full_state_dict();

  /// The bytes that this rank has sent so far, for each process group.
  std::map<std::string, int64_t> bytes_sent() const;

  /// The model that it trains.
  Model& model() const;

  /// The optimizer that it steps.
  Optimizer& optimizer() const;

  /// The options in force.
  const AcceleratorConfig& config() const;

  /// The device that it trains on.
  at::Device device() const;

  /// The types that the `dtype` option has come to.
  const Precision& precision() const;

  // A GPU skips an update by itself, so these four wait to learn whether it has skipped the latest.

  /// The number of updates that were applied. On a GPU, it waits for the latest.
  int64_t updates() const;

  /// The number of updates that were skipped because a gradient was not finite.
  int64_t skipped() const;

  /// The L2 norm of the latest update's gradient, before clipping. Empty before the first.
  std::optional<double> grad_norm() const;

  /// The loss scale. Null if the loss is not scaled.
  DynamicLossScale* loss_scale();

  /// What the latest step's forward function returned, detached.
  const Tree& last_output() const;

  /// @cond internal
  /// The parts behind this facade, for code within Stoker.
  engine::Engine& engine() const { return *engine_; }
  /// @endcond

 private:
  std::unique_ptr<engine::Engine> engine_;
};

// Planning without training. Neither function leaves a trace in the weights, the gradients, the
// buffers or the random state, and neither needs the memory that it predicts.

/// The options of `plan` and `find_batch_size`.
struct PlanOptions {
  OptionValue budget;        ///< In any form of `memory_budget`. By default, the config's.
  AcceleratorConfig config;  ///< The options that training will have.
  EMA* ema = nullptr;        ///< An EMA whose memory counts too.

  /// @cond internal
  std::shared_ptr<Host> host = std::make_shared<Host>();
  /// @endcond
};

/// Measures what a whole update on this batch needs on the model's device, and returns the cheapest
/// way to fit it in the budget. It trains nothing. Throws c10::ValueError, with the smallest budget
/// that would do, if there is no way.
TrainingPlan plan(const ModelRef& model, const OptimizerRef& optimizer, const Tree& batch,
                  const Forward& forward, const PlanOptions& options = {});

/// The largest batch for which a whole update fits without further recomputation or offloading.
/// Without a budget, that is in 90% of the free memory. `make_batch` may give fewer rows than it is
/// asked for, if it has no more.
int64_t find_batch_size(const ModelRef& model, const OptimizerRef& optimizer,
                        const std::function<Tree(int64_t rows)>& make_batch, const Forward& forward,
                        const PlanOptions& options = {},
                        std::optional<int64_t> max_batch_size = std::nullopt);

/// The hardware, and what Stoker would use on it with the default options.
Report system_info();

}  // namespace stoker

// `Sequential` and `AnyModule` erase their arguments' types, so no conversion can take place there.
// These hand them a leaf as its tensor, so that `model->forward(batch[0])` serves every module.

/// @cond internal
template <>
inline torch::nn::AnyValue::AnyValue(const stoker::Tree& value)
    : AnyValue(value.as<at::Tensor>() ? AnyValue(value.tensor()) : AnyValue(stoker::Tree(value))) {}

template <>
inline torch::nn::AnyValue::AnyValue(stoker::Tree& value) : AnyValue(std::as_const(value)) {}
/// @endcond
