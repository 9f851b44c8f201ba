#pragma once

#include <functional>
#include <future>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "stoker/allocator/spill.h"
#include "stoker/checkpoint/parts.h"
#include "stoker/checkpoint/shards.h"
#include "stoker/core/host.h"
#include "stoker/core/model.h"
#include "stoker/core/tree.h"
#include "stoker/data/cursor.h"
#include "stoker/dispatch/gpu_settings.h"
#include "stoker/dispatch/scope.h"
#include "stoker/engine/buffer_snapshot.h"
#include "stoker/engine/compilation.h"
#include "stoker/engine/config.h"
#include "stoker/engine/loss.h"
#include "stoker/engine/report.h"
#include "stoker/io/file.h"
#include "stoker/memory/plan/plan.h"
#include "stoker/optim/ema.h"
#include "stoker/optim/optimizer.h"
#include "stoker/optim/scheduler.h"
#include "stoker/precision/loss_scale.h"
#include "stoker/precision/precision.h"

namespace stoker {

namespace distributed {
class Parallel;
}
namespace memory {
struct TrainState;
}
namespace optim {
struct UpdateResult;
struct UpdateSettings;
}  // namespace optim
namespace profile {
class Stopwatch;
}

class BudgetKeeper;
class LoopChecker;
class UpdateTracker;
class Pass;
class SWA;
class Window;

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
  std::optional<std::string> obstacle_to_compiling = kNoCompiler;
};

/// Runs training steps of a model and its optimizer on Stoker's tuned path.
///
///     stoker::Accelerator accelerator(model, optimizer, {.grad_accum_steps = 4});
///     accelerator.step({inputs, labels}, [&](const stoker::Tree& batch) {
///       return torch::nn::functional::cross_entropy(model->forward(batch[0]), batch[1]);
///     });
///
/// One thread at a time may use an Accelerator. Any exception from `step`, `backward`, `update` or
/// `flush` discards the open accumulation window and leaves the Accelerator usable.
class Accelerator {
 public:
  using Forward = stoker::Forward;

  /// Stoker's kernels, precision and memory plan, on this thread, for as long as it lives.
  class [[nodiscard]] Scope {
   public:
    explicit Scope(Accelerator& accelerator);

   private:
    std::shared_ptr<void> lap_;
    dispatch::AppliedGpuSettings on_gpu_;
    dispatch::Scope scope_;
    std::shared_ptr<void> budget_;
    std::shared_ptr<void> mesh_;
  };

  /// Moves the model to the device. Throws, with nothing changed, if the arguments do not fit.
  Accelerator(ModelRef model, OptimizerRef optimizer, AcceleratorConfig config = {},
              Attachments attachments = {});

  Accelerator(Accelerator&&) = default;
  Accelerator& operator=(Accelerator&&) = default;
  Accelerator(const Accelerator&) = delete;
  Accelerator& operator=(const Accelerator&) = delete;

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
  /// takes part in the updates of any that have more batches.
  void flush();

  /// Drops whatever the window holds, and what its passes did to the model's buffers.
  void discard();

  /// Flushes, and steps a scheduler whose interval is the epoch.
  void end_epoch();

  /// One pass over the loader, for a range-based `for`. It goes on from a position that was just
  /// loaded. Its last batch closes a short window, and its end calls `end_epoch`.
  Pass dataloader();

  /// Passes over the loader that are complete.
  int64_t epoch() const { return cursor_.position().epoch; }

  /// Writes the whole training state, an open window too, as a checkpoint. With `background`, it
  /// returns as soon as it has a copy; a failure is then printed, and `wait_for_save` throws it.
  void save(const Path& directory, bool background = false);
  void wait_for_save();

  /// Restores a checkpoint, or the newest in a run's directory. Changes nothing if it throws.
  void load(const Path& directory);

  /// Adds an object to what is saved and loaded. It must outlive the Accelerator, and have
  /// `State state_dict()` and `load_state_dict(const State&)`, as an Accelerator does.
  template <class Object>
  void register_state(const std::string& name, Object& object) {
    register_part(name, Stateful::of(object), checkpoint::Part::IfAbsent::refuse);
  }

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

  Model& model() const { return *model_; }
  Optimizer& optimizer() const { return *optimizer_; }
  const AcceleratorConfig& config() const { return config_; }
  at::Device device() const { return device_; }
  const Precision& precision() const { return precision_; }

  // A GPU skips an update by itself, so these four wait to learn whether it has skipped the latest.

  int64_t updates() const;
  int64_t skipped() const;

  /// Of the latest window's mean gradient, before clipping. Nothing before the first.
  std::optional<double> grad_norm() const;

  /// Null if the loss is not scaled.
  DynamicLossScale* loss_scale();

  /// What the latest step's forward function returned, detached.
  const Tree& last_output() const { return last_output_; }

  // What follows is for the Trainer, `verify` and hosts.

  /// The counts, some of which can be read without waiting.
  UpdateTracker& tracker() const { return *tracker_; }

  /// Times the phases for the report.
  profile::Stopwatch& stopwatch() const { return *stopwatch_; }

  /// The host does the compiling, and keeps the state up to date.
  Compilation& compilation() { return compilation_; }

  /// The batch as `step` hands it on: on the device, in the inputs' precision.
  Tree prepare(const Tree& batch) const;

  /// `evaluate`, for a batch that is prepared and a caller that is in the scope without gradients.
  Tree evaluate_whole(const Tree& batch, const Forward& forward);

  /// The same, in as many pieces as `split_batch` allows and the budget needs.
  void evaluate_in_pieces(const Tree& batch, const Forward& forward,
                          c10::function_ref<void(const Tree& piece, const Tree& output)> use);

  /// While the result lives, copies of the state that the budget has no room for go to the disk.
  allocator::SpillGuard copies_within_budget() const;

  /// The same for a checkpoint that is read, whose tensors are whole however the model is split.
  allocator::SpillGuard room_for_loading() const;

  /// Every rank must come to these under the same name. The first gives the largest value.
  double barrier(const char* name, double value = 0);
  std::vector<State> all_gather_object(const char* name, const State& mine);

  /// The ranks, for this thread and for the one that writes checkpoints.
  checkpoint::RankGroup ranks(const char* name);
  checkpoint::RankGroup writers() const;

  /// This rank's next batch.
  std::optional<Tree> next_of(data::Cursor& cursor);

  /// Gives the ranks different random numbers, if they do not have them yet.
  void part_streams();

  /// In place of a `step`, for a rank that has no batch while others have.
  void sit_out();

  bool has_open_window() const;

  /// Whether batches are weighed against each other in an update.
  bool weighs_batches() const;

  /// For a host that sees the user call the optimizer's `step`. Throws if that would go wrong.
  void check_step_by_hand() const;

  /// For a state whose tensors go by the weights' names, and are split as those are.
  Stateful with_shards(Stateful object) const;

  /// Of the latest micro-batch.
  double last_count() const { return last_count_; }

  const ModelRef& model_ref() const { return model_; }
  const Attachments& attachments() const { return attachments_; }
  data::Cursor& cursor() { return cursor_; }
  data::Settings data_settings() const;

  /// The steps of a `Pass`. After nothing, the pass has ended.
  void begin_pass();
  std::optional<Tree> next_batch();
  void abandon_pass() { is_on_last_batch_ = false; }

  /// A part that loading takes in place of "model", which then has the weights for evaluation.
  static constexpr const char* kTrainingWeights = "training_weights";

  /// In the order in which they must be loaded.
  checkpoint::Parts parts();
  void register_part(const std::string& name, Stateful object,
                     checkpoint::Part::IfAbsent if_absent);

  /// `save` and `load_state_dict`, for `parts()` and more.
  void save_parts(const checkpoint::Parts& parts, const Path& directory, bool background);
  void load_parts(const checkpoint::Parts& parts, const State& saved, const std::string& source);

  /// Throws unless the average is of this model, and lets it set this optimizer's rate.
  void adopt(SWA& swa) const;

  /// Steps a scheduler that follows a metric.
  void step_scheduler_on(double value) const;

  /// While it is held, the scheduler is not stepped.
  void hold_scheduler(bool held) { is_scheduler_held_ = held; }

  /// Lets runs be compared that would otherwise draw different masks.
  void turn_dropout_off();

  /// From now on only `flush` updates. A budget is still planned for the configured window.
  void close_windows_by_hand();

 private:
  void discarding_window_on_error(c10::function_ref<void()> work);
  memory::TrainState subject() const;
  void join_ranks();
  distributed::Parallel* parallel();
  void adapt_to_ranks(checkpoint::Parts& parts);
  void check_windows_are_closed();
  void place_model();
  Outcome run(const Tree& batch, const Forward& forward);
  Outcome run_within_budget(const Tree& batch, const Forward& forward);
  void differentiate(const Loss& loss, bool retain_graph);
  double weigh(double count);
  void take_gradients(double weight);
  void update_if_full();
  void note_window_start();
  void count_in(double count);
  double loss_factor();
  void request_update();
  void close_window();
  void apply_window(double gradient_scale);
  bool queue_update(const optim::UpdateSettings& settings);
  void warn_about(const optim::UpdateResult& result) const;
  bool steps_scheduler(std::string_view interval) const;
  void step_scheduler(std::string_view interval) const;
  Stateful saved_counts();

  ModelRef model_;
  OptimizerRef optimizer_;
  AcceleratorConfig config_;
  Attachments attachments_;
  at::Device device_;
  Precision precision_;
  Compilation compilation_;
  std::shared_ptr<UpdateTracker> tracker_;
  std::shared_ptr<profile::Stopwatch> stopwatch_;
  std::shared_ptr<const dispatch::ScopeSettings> scope_settings_;
  std::shared_ptr<Window> window_;
  std::shared_ptr<LoopChecker> checker_;
  BufferSnapshot buffers_;
  GuessedCounts guessed_counts_;
  std::vector<at::Tensor> other_leaves_;  ///< Those that the latest scaled loss has reached.
  Stateful added_groups_;
  std::shared_ptr<BudgetKeeper> keeper_;             ///< Null without a `memory_budget`.
  std::shared_ptr<distributed::Parallel> parallel_;  ///< Null for a single process.
  TakeoverGuard hold_on_ema_;
  data::Cursor cursor_;
  bool is_on_last_batch_ = false;
  bool is_scheduler_held_ = false;
  checkpoint::Parts registered_;
  bool is_gathering_ = false;
  std::future<void> pending_save_;

  Tree last_output_;
  double last_count_ = 1;
  std::string update_method_;  ///< Empty until this process has made an update.
};

/// The batches of one pass over an Accelerator's loader.
class Pass {
 public:
  class Iterator {
   public:
    explicit Iterator(Accelerator& accelerator) : accelerator_(&accelerator) { ++*this; }

    const Tree& operator*() const { return batch_; }
    bool operator==(std::default_sentinel_t /*end*/) const { return is_at_end_; }
    Iterator& operator++();

   private:
    Accelerator* accelerator_;
    Tree batch_;
    bool is_at_end_ = false;
  };

  explicit Pass(Accelerator& accelerator) : accelerator_(&accelerator) { accelerator.begin_pass(); }
  ~Pass() { accelerator_->abandon_pass(); }
  Pass(const Pass&) = delete;
  Pass& operator=(const Pass&) = delete;

  Iterator begin() const { return Iterator(*accelerator_); }
  static std::default_sentinel_t end() { return {}; }

 private:
  Accelerator* accelerator_;
};

}  // namespace stoker
