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

/// docs/trainer.md describes each option.
struct TrainerConfig {
  std::optional<int64_t> epochs;  ///< By default 1, or no limit if there is a `max_updates`.
  std::optional<int64_t> max_updates;
  std::optional<std::string> run_dir;
  std::optional<std::string> checkpoint_path;
  std::optional<int64_t> save_every;
  std::optional<int64_t> val_every;
  int64_t log_every = 50;
  int64_t keep_last = 2;
  std::optional<int64_t> early_stopping_patience;
  std::string monitor = "val_loss";
  std::optional<std::string> mode;  ///< By default, what the monitored name says.
  double min_delta = 0;
  bool resume = true;

  static const OptionTable<TrainerConfig>& options();
  void check_together() const;
};

/// What a Trainer trains on, and how it gets a loss.
struct Task {
  using OfOutput = std::function<Tree(const Tree& output, const Tree& batch)>;

  BatchesRef train_loader;
  BatchesRef val_loader;
  Forward forward_fn;  ///< Gives the output, or without `loss_fn`, the loss.
  OfOutput loss_fn;    ///< Gives the loss in any form that `Accelerator::step` takes.
  OfOutput metric_fn;  ///< Gives a dict of means.
  SWA* swa = nullptr;  ///< Must outlive the Trainer.
};

/// A list with an entry for each epoch, by name: "train_loss", "val_loss", "lr", "val_<metric>".
/// Validation's values are its latest, and NaN before its first. Without it, "val_loss" is empty.
using History = std::map<std::string, std::vector<double>>;

/// The best value of what is monitored, and when it was seen.
struct Best {
  double value = 0;
  int64_t epoch = 0;  ///< From 1.
  checkpoint::Place place;
};

/// A signal asked the run to stop, and it has, after saving. A program usually ends with the status
/// 128 + `signal()`.
class Stopped : public std::runtime_error {
 public:
  explicit Stopped(int signal);
  int signal() const { return signal_; }

 private:
  int signal_;
};

/// Hooks into a Trainer's loop. Add-ons are called in the order in which they were added, and later
/// ones wrap earlier ones' `run_batch`. One with state of its own registers it in `on_attach`.
class AddOn {
 public:
  virtual ~AddOn() = default;

  virtual void on_attach(Trainer& /*trainer*/) {}

  /// After any resume.
  virtual void on_fit_start(Trainer& /*trainer*/) {}

  virtual Tree run_batch(Trainer& /*trainer*/, const Tree& batch,
                         c10::function_ref<Tree(const Tree&)> inner) {
    return inner(batch);
  }

  virtual void logging(Trainer& /*trainer*/, const Tree& /*step*/) {}
  virtual void on_validation(Trainer& /*trainer*/, const Metrics& /*metrics*/) {}
  virtual void on_epoch_end(Trainer& /*trainer*/, const Metrics& /*metrics*/) {}

  /// The monitored value has improved, and the state is fit to be saved.
  virtual void on_best(Trainer& /*trainer*/) {}

  /// Not called if the run ends in an exception.
  virtual void on_fit_end(Trainer& /*trainer*/) {}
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
  virtual ~Trainer();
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
    accelerator_->register_state(name, object, /*required=*/false);
  }

  /// From a hook: adds values to this update's record.
  void log(const Metrics& values);

  /// From a hook: ends `fit` after this batch, as a limit would.
  void stop();

  Accelerator& accelerator() const { return *accelerator_; }
  Task& task() { return task_; }
  TrainerConfig& config() { return config_; }  ///< May be changed between runs.

  /// Those that are complete.
  int64_t epoch() const;
  const std::optional<Best>& best() const;
  bool has_stopped_early() const;

  /// An epoch that is under way has an entry too.
  History history() const;

  /// The parts behind this facade, for code within Stoker.
  trainer::Run& internals() const { return *run_; }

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

  void save_state(Trainer& trainer) const { trainer.save(directory_ / "state"); }
  void load_state(Trainer& trainer) const { trainer.load(directory_ / "state"); }

  /// Gives the bytes of a .ckpt file, for a host whose objects have a state dict of their own.
  using Encode = std::function<std::string()>;

  /// These return the file's path.
  Path save_model(Trainer& trainer, const std::string& name = "model") const;
  Path save_optimizer(Trainer& trainer, const Encode& encode = {}) const;
  Path save_scheduler(Trainer& trainer, const Encode& encode = {}) const;

  /// A name without a format's ending gets this one's.
  Path path_for(const std::string& name) const;

 private:
  Path directory_;
  std::string ending_;
};

}  // namespace stoker
