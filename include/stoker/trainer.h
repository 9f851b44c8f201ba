#pragma once

// A whole run, which resumes where it was stopped. docs/trainer.md is its manual.

#include <c10/util/FunctionRef.h>

#include <stdexcept>

#include "stoker/accelerator.h"
#include "stoker/checkpoints.h"
#include "stoker/logging.h"

namespace stoker {

class Trainer;

namespace trainer {
struct Run;
}

/// The options of a Trainer's loop. docs/trainer.md describes each in full.
struct TrainerConfig {
  std::optional<int64_t> epochs;       ///< By default 1, or no limit if there is a `max_updates`.
  std::optional<int64_t> max_updates;  ///< Ends the run after this many updates.
  std::optional<std::string> run_dir;  ///< Holds the checkpoints and logs.
  std::optional<std::string> checkpoint_path;  ///< A file that gets the best weights.
  std::optional<int64_t> save_every;  ///< Updates between checkpoints. By default, an epoch's.
  std::optional<int64_t> val_every;   ///< Updates between validations. By default, an epoch's.
  int64_t log_every = 50;             ///< Updates between records in the log.
  int64_t keep_last = 2;              ///< Checkpoints to keep, beside the best.
  /// Stops after this many validations in a row with no improvement.
  std::optional<int64_t> early_stopping_patience;
  std::string monitor = "val_loss";  ///< The metric that says which weights are best.
  /// "min" or "max". By default, what the monitored name says.
  std::optional<std::string> mode;
  double min_delta = 0;  ///< The least change that counts as an improvement.
  bool resume = true;    ///< False refuses a `run_dir` that has checkpoints.

  /// @cond internal
  static const OptionTable<TrainerConfig>& options();
  void check_together() const;
  /// @endcond
};

/// What a Trainer trains on, and how it gets a loss.
struct Task {
  /// A function of the model's output and the batch that it came from.
  using OfOutput = std::function<Tree(const Tree& output, const Tree& batch)>;

  BatchesRef train_loader;  ///< The batches to train on.
  BatchesRef val_loader;    ///< The batches to validate on, if any.
  Forward forward_fn;       ///< Gives the output, or without `loss_fn`, the loss.
  OfOutput loss_fn;         ///< Gives the loss in any form that `Accelerator::step` takes.
  OfOutput metric_fn;       ///< Gives a dict of means.
  SWA* swa = nullptr;       ///< Updated after each epoch. It must outlive the Trainer.
};

/// A list with an entry for each epoch, by name: "train_loss", "val_loss", "lr", "val_<metric>".
/// Validation's values are its latest, and NaN before its first. Without it, "val_loss" is empty.
using History = std::map<std::string, std::vector<double>>;

/// The best value of what is monitored, and when it was seen.
struct Best {
  double value = 0;         ///< The monitored metric.
  int64_t epoch = 0;        ///< From 1.
  checkpoint::Place place;  ///< The updates by then.
};

/// Thrown by `Trainer::fit` after SIGTERM or Ctrl-C, once the run is saved. A program usually ends
/// with the status 128 + `signal()`.
class Stopped : public std::runtime_error {
 public:
  /// Takes the signal's number.
  explicit Stopped(int signal);

  /// The signal's number, such as SIGTERM.
  int signal() const { return signal_; }

 private:
  int signal_;
};

/// Hooks into a Trainer's loop. Add-ons are called in the order in which they were added, and later
/// ones wrap earlier ones' `run_batch`. One with state of its own registers it in `on_attach`.
class AddOn {
 public:
  virtual ~AddOn() = default;

  /// Called by `Trainer::add_on`.
  virtual void on_attach(Trainer& /*trainer*/) {}

  /// Called before the first batch, after any resume.
  virtual void on_fit_start(Trainer& /*trainer*/) {}

  /// Wraps each training step. `inner(batch)` trains on a batch, and returns its step's dict.
  virtual Tree run_batch(Trainer& /*trainer*/, const Tree& batch,
                         c10::function_ref<Tree(const Tree&)> inner) {
    return inner(batch);
  }

  /// Called with each training step's dict.
  virtual void logging(Trainer& /*trainer*/, const Tree& /*step*/) {}

  /// Called after each validation, with its metrics.
  virtual void on_validation(Trainer& /*trainer*/, const Metrics& /*metrics*/) {}

  /// Called after each epoch, with its entry of the history.
  virtual void on_epoch_end(Trainer& /*trainer*/, const Metrics& /*metrics*/) {}

  /// Called when the monitored value has improved. The state may be saved here.
  virtual void on_best(Trainer& /*trainer*/) {}

  /// Called when the run ends, unless that is by an exception.
  virtual void on_fit_end(Trainer& /*trainer*/) {}
};

/// A whole run: epochs, validation, early stopping, logs, and checkpoints from which it resumes.
///
///     stoker::Trainer trainer({model, optimizer}, {.train_loader = batches, .forward_fn = loss},
///                             {.epochs = 10, .run_dir = "runs/first"});
///     stoker::History history = trainer.fit();
class Trainer {
 public:
  /// Takes over an Accelerator. Throws c10::ValueError for an invalid option.
  Trainer(Accelerator accelerator, Task task, TrainerConfig config = {});

  /// Shares an Accelerator with other code.
  Trainer(std::shared_ptr<Accelerator> accelerator, Task task, TrainerConfig config = {});
  virtual ~Trainer();
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;

  /// Trains until the config's limits, which count from the start of the run. The first call
  /// resumes from `run_dir`. With one, SIGTERM and Ctrl-C save the run and throw Stopped. Throws
  /// FileError if its last save has failed.
  History fit();

  /// Runs the loop of `fit` on these loaders, for `epochs` more than earlier calls asked for.
  History run(int64_t epochs, BatchesRef loader, BatchesRef val_loader = {});

  /// Returns the means of `test_step` over the loader, such as "val_loss". It uses the EMA's
  /// weights if there is one.
  Metrics validate(const BatchesRef& loader);

  /// Returns each batch's `predict_step`, on the CPU, with the weights that the model holds.
  std::vector<Tree> inference(const BatchesRef& loader);

  /// Puts the best weights into the model, as they were validated.
  void load_best();

  /// Writes a checkpoint as `Accelerator::save` does, with the loop's own state.
  void save(const Path& directory, bool background = false);

  /// Restores a checkpoint, or the newest in a run's directory.
  void load(const Path& directory);

  /// For a subclass: computes a training batch's dict with "loss", by default from the Task's
  /// functions. The Trainer runs backward and the update.
  virtual Tree train_step(const Tree& batch);

  /// For a subclass: computes a validation batch's dict with "loss". Each of its numbers becomes
  /// `val_<name>`.
  virtual Tree test_step(const Tree& batch);

  /// For a subclass: computes a batch's output for `inference`.
  virtual Tree predict_step(const Tree& batch);
  /// Called after a validation's last batch. Returns metrics of the whole set, such as an F1.
  virtual Metrics test_end() { return {}; }
  /// Trains on a batch, and returns its step's dict.
  virtual Tree run_batch(const Tree& batch);

  /// Called with each training step's dict.
  virtual void logging(const Tree& /*step*/) {}

  /// Adds an add-on's hooks to the loop.
  void add_on(const std::shared_ptr<AddOn>& add_on);

  /// Sends the run's records to a logger too.
  void add_logger(std::shared_ptr<Logger> logger);

  /// Adds an object to checkpoints, as `Accelerator::register_state` does. Loading a checkpoint
  /// that lacks it only warns.
  template <class Object>
  void register_state(const std::string& name, Object& object) {
    accelerator_->register_state(name, object, /*required=*/false);
  }

  /// From a hook: adds values to this update's record.
  void log(const Metrics& values);

  /// From a hook: ends `fit` after this batch, as a limit would.
  void stop();

  /// The Accelerator that runs its steps.
  Accelerator& accelerator() const { return *accelerator_; }

  /// Its loaders and functions.
  Task& task() { return task_; }

  /// Its options, which may be changed between runs.
  TrainerConfig& config() { return config_; }

  /// The number of complete epochs.
  int64_t epoch() const;

  /// The best monitored value so far, if there is one.
  const std::optional<Best>& best() const;

  /// Whether early stopping has ended the run.
  bool has_stopped_early() const;

  /// The metrics of each epoch. One that is under way has an entry too.
  History history() const;

  /// @cond internal
  /// The parts behind this facade, for code within Stoker.
  trainer::Run& internals() const { return *run_; }
  /// @endcond

 private:
  History fit_until(std::optional<int64_t> epochs);

  std::shared_ptr<Accelerator> accelerator_;
  Task task_;
  TrainerConfig config_;
  std::unique_ptr<trainer::Run> run_;
};

/// Keeps a run's best state in a directory. Whenever the monitored value improves, it saves a whole
/// checkpoint as "state" and the weights as "model.ckpt" or "model.safetensors".
class StateManager final : public AddOn {
 public:
  /// The format is "ckpt", which `torch.load` opens, or "safetensor".
  explicit StateManager(const Path& save_path, const std::string& save_format = "ckpt");

  void on_best(Trainer& trainer) override;

  /// Saves a whole checkpoint, as "state" in the directory.
  void save_state(Trainer& trainer) const { trainer.save(directory_ / "state"); }

  /// Restores that checkpoint.
  void load_state(Trainer& trainer) const { trainer.load(directory_ / "state"); }

  /// Gives the bytes of a .ckpt file, in place of the default ones. Python passes `torch.save`'s.
  using Encode = std::function<std::string()>;

  /// Saves the model's weights, and returns the file's path.
  Path save_model(Trainer& trainer, const std::string& name = "model") const;

  /// Saves the optimizer's state, and returns the file's path.
  Path save_optimizer(Trainer& trainer, const Encode& encode = {}) const;

  /// Saves the scheduler's state, and returns the file's path.
  Path save_scheduler(Trainer& trainer, const Encode& encode = {}) const;

  /// The path of a file in the directory. A name without a format's ending gets `save_format`'s.
  Path path_for(const std::string& name) const;

 private:
  Path directory_;
  std::string ending_;
};

}  // namespace stoker
