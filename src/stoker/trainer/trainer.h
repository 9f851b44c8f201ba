#pragma once

#include "stoker/engine/accelerator.h"
#include "stoker/optim/swa.h"
#include "stoker/trainer/add_on.h"
#include "stoker/trainer/best_weights.h"
#include "stoker/trainer/config.h"
#include "stoker/trainer/log_entries.h"
#include "stoker/trainer/progress.h"
#include "stoker/trainer/saver.h"
#include "stoker/trainer/signals.h"

namespace stoker {

namespace trainer {
class Loop;
}

/// What a Trainer trains on, and how it gets a loss.
struct Task {
  using OfOutput = std::function<Tree(const Tree& output, const Tree& batch)>;

  BatchesRef train_loader;
  BatchesRef val_loader;
  Accelerator::Forward forward_fn;  ///< Gives the output, or without `loss_fn`, the loss.
  OfOutput loss_fn;                 ///< Gives the loss in any form that `Accelerator::step` takes.
  OfOutput metric_fn;               ///< Gives a dict of means.
  SWA* swa = nullptr;               ///< Must outlive the Trainer.
};

/// A whole run: epochs, validation, early stopping, logs, and checkpoints from which it resumes.
///
///     stoker::Trainer trainer({model, optimizer}, {.train_loader = batches, .forward_fn = loss},
///                             {.epochs = 10, .run_dir = "runs/first"});
///     stoker::History history = trainer.fit();
class Trainer {
 public:
  Trainer(Accelerator accelerator, Task task, TrainerConfig config = {});
  Trainer(std::shared_ptr<Accelerator> accelerator, Task task, TrainerConfig config = {});
  virtual ~Trainer() = default;
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;

  /// Trains until the config's limits, which count from the start of the run. The first call
  /// resumes from `run_dir`. Throws Stopped, after saving, on SIGTERM or Ctrl-C, and
  /// FileError if its last save has failed.
  History fit();

  /// The same loop, for `epochs` beyond where the last call was to end.
  History run(int64_t epochs, BatchesRef loader, BatchesRef val_loader = {});

  /// The means of `test_step`, with the EMA's weights if there is one: "val_loss" and so on.
  Metrics validate(const BatchesRef& loader);

  /// Each batch's `predict_step`, on the CPU, with the weights that the model holds.
  std::vector<Tree> inference(const BatchesRef& loader);

  /// Installs the best weights, as they were validated.
  void load_best();

  /// The Accelerator's `save` and `load`, with the loop's own state.
  void save(const Path& directory, bool background = false);
  void load(const Path& directory);

  // The hooks of a subclass. The steps only compute, and return a dict with "loss".

  virtual Tree train_step(const Tree& batch);
  virtual Tree test_step(const Tree& batch);
  virtual Tree predict_step(const Tree& batch);
  /// After a validation's last batch. Gives values of the whole set, such as an F1, that are no
  /// mean.
  virtual Metrics test_end() { return {}; }
  /// Trains on a batch, and returns its step's dict.
  virtual Tree run_batch(const Tree& batch);
  virtual void logging(const Tree& /*step*/) {}

  void add_on(const std::shared_ptr<AddOn>& add_on);
  void add_logger(std::shared_ptr<Logger> logger);

  /// As the Accelerator's, but a checkpoint that lacks the object only warns.
  template <class Object>
  void register_state(const std::string& name, Object& object) {
    accelerator_->register_part(name, Stateful::of(object), checkpoint::Part::IfAbsent::warn);
  }

  /// From a hook: adds values to this update's record.
  void log(const Metrics& values) { log_entries_.add(values, trainer::LogEntries::kHook); }

  /// From a hook: ends `fit` after this batch, as a limit would.
  void stop() { is_asked_to_stop_ = true; }

  Accelerator& accelerator() const { return *accelerator_; }
  Task& task() { return task_; }
  TrainerConfig& config() { return config_; }  ///< May be changed between runs.

  /// Those that are complete.
  int64_t epoch() const { return progress_.epoch; }
  const std::optional<Best>& best() const { return progress_.best; }
  bool has_stopped_early() const;

  /// An epoch that is under way has an entry too.
  History history() const;

  // What follows is for add-ons and hosts.

  checkpoint::Parts parts();
  trainer::Saver& saver() { return saver_; }

  /// Calls `use` on each batch, prepared, in evaluation mode and in Stoker's scope, with no
  /// gradients. It leaves no trace in any random generator. With `shares_out`, each rank takes its
  /// share of the batches, and else all.
  void for_each_batch(const BatchesRef& loader, c10::function_ref<void(const Tree&)> use,
                      bool training = false, bool shares_out = false);

  /// In at least fp32, unless a policy names the output's type.
  at::Tensor as_output(const at::Tensor& tensor) const;

  /// A copy of the weights that `validate` uses.
  State validated_weights();

 private:
  friend class trainer::Loop;

  History run_until(std::optional<int64_t> epochs);
  void restore(const State& saved, const std::string& source);
  Metrics epoch_summary() const;
  Stateful global_generators() const;
  bool is_best_to_be_saved();

  std::shared_ptr<Accelerator> accelerator_;
  Task task_;
  TrainerConfig config_;
  std::vector<std::shared_ptr<AddOn>> add_ons_;
  std::vector<std::shared_ptr<Logger>> loggers_;
  trainer::Saver saver_;

  trainer::Progress progress_;
  State given_settings_;
  trainer::EvaluationWeights evaluated_;
  trainer::BestWeights best_weights_;
  trainer::LogEntries log_entries_;
  GuessedCounts guessed_counts_;  ///< Of validation.
  std::string run_id_;
  int64_t planned_epochs_ = 0;
  bool is_ahead_of_run_dir_ = false;  ///< Whether it has trained or loaded, and so does not resume.
  bool has_run_ = false;
  bool is_running_ = false;
  bool is_asked_to_stop_ = false;
};

}  // namespace stoker
