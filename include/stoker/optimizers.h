#pragma once

// Optimizers, learning-rate schedules, and a factory of both. Each optimizer is a LibTorch one that
// also works alone.

#include <torch/optim/optimizer.h>
#include <torch/optim/schedulers/lr_scheduler.h>

#include <concepts>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "stoker/arguments.h"
#include "stoker/core/model.h"
#include "stoker/optimizer_options.h"

namespace torch::optim {
class ReduceLROnPlateauScheduler;
}

namespace stoker {

/// The base class of Stoker's optimizers, which are LibTorch optimizers with a fused step.
/// `torch::save` and `torch::load` use the format of LibTorch's own, so that a file goes to and
/// from the one with the same rule.
class FusedOptimizer : public torch::optim::Optimizer {
 public:
  /// Makes the optimizer of this name, such as "adamw". It has no parameters until `add_group`.
  /// Throws, naming the option, if one is not valid.
  FusedOptimizer(std::string_view name, const OptionValues& defaults);

  /// Adds a parameter group. Throws, naming the option, if one is not valid.
  void add_group(std::vector<at::Tensor> parameters, const OptionValues& settings);

  /// Steps each parameter that has a gradient. Returns the closure's loss, if there is one.
  at::Tensor step(LossClosure closure = nullptr) final;

  /// Writes the options and the state, for `torch::save`.
  void save(torch::serialize::OutputArchive& archive) const override;
  /// Reads them, for `torch::load`. Changes nothing unless the archive fits.
  void load(torch::serialize::InputArchive& archive) override;
};

/// One of Stoker's optimizers, whose options are a struct. It works with or without an Accelerator.
///
///     stoker::FusedAdamW optimizer(model->parameters(), {.lr = 3e-4, .state_bits = 8});
template <class Options>
class OptimizerOf final : public FusedOptimizer {
 public:
  /// Makes one parameter group. Throws, naming the option, if one is not valid.
  explicit OptimizerOf(std::vector<at::Tensor> parameters, const Options& settings = {})
      : FusedOptimizer(Options::kName, Options::options().values_of(settings)) {
    add_group(std::move(parameters), settings);
  }

  /// Adds a parameter group with options of its own.
  void add_group(std::vector<at::Tensor> parameters, const Options& settings) {
    FusedOptimizer::add_group(std::move(parameters), Options::options().values_of(settings));
  }

  /// A group's options, which may be changed between steps.
  Options& settings(size_t group = 0);
};

/// torch's AdamW, with optional 8-bit state.
using FusedAdamW = OptimizerOf<options::AdamW>;

/// Steps by the sign of the momentum, so wants a learning rate well below AdamW's.
using Lion = OptimizerOf<options::Lion>;

/// torch's SGD.
using SGD = OptimizerOf<options::SGD>;

/// torch's RMSprop.
using RMSProp = OptimizerOf<options::RMSProp>;

/// torch's Adafactor, whose state for a matrix is one row and one column.
using Adafactor = OptimizerOf<options::Adafactor>;

/// torch's Muon for matrices, and AdamW for other parameters.
using Muon = OptimizerOf<options::Muon>;

/// @cond internal
namespace optim {

struct ParamState;

/// Why an optimizer must run its own step.
struct NotAdopted {
  std::string reason;
};

}  // namespace optim
/// @endcond

/// An optimizer as Stoker sees it, whichever language it is written in. A program need not derive
/// from this, since OptimizerRef adapts any LibTorch optimizer. That object stays the only owner of
/// settings and state: they are read from it for every update and written back to it.
class Optimizer {
 public:
  virtual ~Optimizer() = default;

  /// @cond internal
  virtual std::string name() const = 0;

  /// Whether it is one of Stoker's, whose own step is the fused update too.
  virtual bool is_stokers() const { return false; }

  /// Whether the size of its step is known not to depend on that of the gradient.
  virtual bool normalises_step() const = 0;

  /// Every group's parameters, in order.
  virtual std::vector<at::Tensor> parameters() const = 0;

  /// How many parameters each group has.
  virtual std::vector<int64_t> group_sizes() const = 0;

  /// The group gets the optimizer's default options.
  virtual void add_group(const std::vector<at::Tensor>& parameters) = 0;
  virtual void remove_last_group() = 0;

  /// For the fused update: the state of each parameter that has a gradient. By default, the
  /// optimizer takes its own `step`.
  virtual std::variant<std::vector<optim::ParamState>, optim::NotAdopted> param_states() const;

  /// Stores the states after an update, leaving what the optimizer's own step would have left.
  virtual void store(std::span<const optim::ParamState> params);

  /// One for each group.
  virtual std::vector<double> learning_rates() const = 0;
  virtual void set_learning_rates(const std::vector<double>& lrs) = 0;

  /// A dict of "kind"; "param_groups", each with its options and its number of "params"; and
  /// "state", with a dict or None for each parameter. An optimizer whose state has another shape
  /// keeps it all under "opaque". The state to load has this optimizer's kind and numbers.
  virtual State state_dict() const = 0;
  virtual void load_state_dict(const State& state) = 0;

  /// The optimizer's own step.
  virtual void step() = 0;

  /// Whether it holds gradients beside `grad`, as one with per-sample gradients does. It then gets
  /// every backward pass, an empty batch's too, and `zero_grad` after every window.
  virtual bool holds_gradients() const { return false; }
  virtual void zero_grad() {}

  /// Whether it trains at other weights than it evaluates at, as a schedule-free one does.
  virtual bool has_modes() const { return false; }
  virtual void switch_mode(bool /*training*/) {}
  /// @endcond
};

/// An optimizer, as an argument. Any LibTorch optimizer converts to one.
class OptimizerRef {
 public:
  /// @cond internal
  template <std::derived_from<Optimizer> Adapter>
  OptimizerRef(std::shared_ptr<Adapter> optimizer) : optimizer_(std::move(optimizer)) {}
  /// @endcond

  /// The optimizer must outlive whatever it is handed to.
  OptimizerRef(torch::optim::Optimizer& optimizer);

  /// @cond internal
  Optimizer* operator->() const { return optimizer_.get(); }
  Optimizer& operator*() const { return *optimizer_; }
  /// @endcond

 private:
  std::shared_ptr<Optimizer> optimizer_;
};

/// The shape of a learning-rate schedule. The learning rate rises in a line from 0 over
/// `warmup_steps`, which count within `total_steps`. It then falls to `min_lr` at `total_steps`,
/// and stays there.
///
/// "onecycle" with no warm-up rises as torch's OneCycleLR does, and like it ends one step sooner.
struct Schedule {
  std::string name = "constant";       ///< "constant", "linear", "cosine" or "onecycle".
  int64_t warmup_steps = 0;            ///< Steps over which the learning rate rises.
  std::optional<int64_t> total_steps;  ///< Needed by all but "constant".
  std::optional<double> max_lr;        ///< The highest group's peak; by default, its learning rate.
  double min_lr = 0;                   ///< The learning rate at the end.

  /// @cond internal
  static const OptionTable<Schedule>& options();
  static std::span<const std::string_view> names();
  void check_together() const;
  /// @endcond

  /// Whether the step that makes `steps` leaves the learning rates alone, so that edits last.
  bool rests_at(int64_t steps) const;

  /// Each group's learning rate after `steps` updates. Groups keep the proportions of their
  /// `base_rates`.
  std::vector<double> rates(int64_t steps, const std::vector<double>& base_rates) const;
};

/// A schedule as OptimizerFactory and configuration files describe it.
struct SchedulerConfig {
  std::optional<std::string> scheduler_type;  ///< A schedule's name. By default "constant".
  double learning_rate = 5e-5;                ///< The peak.
  std::optional<double> learning_rate_end;    ///< The rate at the end. By default 0.
  std::optional<int64_t> warmup_steps;        ///< Steps over which the rate rises.
  std::optional<int64_t> steps;               ///< All steps, the warm-up included.

  /// @cond internal
  static const OptionTable<SchedulerConfig>& options();
  /// @endcond

  /// The same as a Schedule. Throws unless it describes one of Stoker's own.
  Schedule schedule() const;
};

/// @cond internal
/// While one lives, an Accelerator steps an EMA or an LRSchedule, and steps by hand are ignored.
/// Either may outlive the other.
class [[nodiscard]] TakeoverGuard {
 public:
  struct Token {};

  TakeoverGuard() = default;
  explicit TakeoverGuard(std::weak_ptr<Token>& driver) : token_(driver.lock()) {
    if (!token_) driver = token_ = std::make_shared<Token>();
  }

 private:
  std::shared_ptr<Token> token_;
};
/// @endcond

/// A LibTorch scheduler that follows a Schedule. Making it sets the first learning rates.
class LRSchedule final : public torch::optim::LRScheduler {
 public:
  /// The optimizer must outlive it, and have all of its groups already.
  LRSchedule(torch::optim::Optimizer& optimizer, Schedule schedule);

  /// What an LRSchedule saves.
  struct StateDict {
    Schedule schedule;               ///< Its shape.
    int64_t steps = 0;               ///< Steps so far.
    std::vector<double> base_rates;  ///< Each group's learning rate before it was scheduled.
  };

  /// The schedule, and how far it has come.
  const StateDict& state_dict() const { return state_; }
  /// Restores a state. It sets the optimizer's learning rates too, so that the two may be restored
  /// in either order.
  void load_state_dict(StateDict state);

  /// @cond internal
  /// `step` does nothing for as long as the result is kept.
  TakeoverGuard take_over() { return TakeoverGuard(driver_); }
  void advance();
  /// @endcond

 private:
  std::vector<double> get_lrs() override;

  torch::optim::Optimizer* scheduled_;
  StateDict state_;
  std::weak_ptr<TakeoverGuard::Token> driver_;
};

/// Makes a "constant", "linear", "cosine" or "onecycle" schedule. The arguments are the fields of a
/// Schedule.
inline LRSchedule get_scheduler(std::string name, torch::optim::Optimizer& optimizer,
                                int64_t warmup_steps = 0,
                                std::optional<int64_t> total_steps = std::nullopt,
                                std::optional<double> max_lr = std::nullopt, double min_lr = 0) {
  return {optimizer, {std::move(name), warmup_steps, total_steps, max_lr, min_lr}};
}

/// A linear warm-up, and then half a cosine down to 0.
inline LRSchedule create_cosine_schedule(torch::optim::Optimizer& optimizer, int64_t warmup_steps,
                                         int64_t total_steps) {
  return get_scheduler("cosine", optimizer, warmup_steps, total_steps);
}

/// @cond internal
/// The user's learning-rate schedule as the engine sees it.
class Scheduler {
 public:
  virtual ~Scheduler() = default;

  virtual std::string name() const = 0;

  /// One that follows a metric gets `step_on` from a Trainer, and any other gets `step`.
  virtual bool follows_metric() const { return false; }
  virtual void step() {}
  virtual void step_on(double /*value*/) {}

  /// For one that follows a metric: "min" or "max", whichever it takes for better.
  virtual std::optional<std::string> mode() const { return std::nullopt; }

  /// Whether its class is usually stepped once an epoch, as StepLR is.
  virtual bool usually_counts_epochs() const { return false; }

  /// Steps, and returns what takes that back, for an update that a GPU may yet skip.
  virtual std::function<void()> step_tentatively(Optimizer& /*optimizer*/) { return nullptr; }

  /// Whether it has `step_tentatively`. If not, each update waits for the GPU.
  virtual bool can_step_tentatively() const { return false; }

  virtual State state_dict() const = 0;
  virtual void load_state_dict(const State& state) = 0;

  /// Sets the learning rates that belong to its present step, if it can tell them without the
  /// earlier ones. Called when a run resumes under a changed schedule.
  virtual void refresh_learning_rates() {}

  /// Takes back any steps that the user made by hand since the last `step`, where those cannot be
  /// ignored as they happen. Called before the learning rate is read.
  virtual void undo_manual_steps(Optimizer& /*optimizer*/) {}
};
/// @endcond

/// A learning-rate scheduler, as an argument. Any LibTorch scheduler converts to one.
class SchedulerRef {
 public:
  /// No scheduler.
  SchedulerRef() = default;

  /// @cond internal
  template <std::derived_from<Scheduler> Adapter>
  SchedulerRef(std::shared_ptr<Adapter> scheduler) : scheduler_(std::move(scheduler)) {}
  /// @endcond

  /// The scheduler must outlive whatever it is handed to.
  SchedulerRef(torch::optim::LRScheduler& scheduler);

  /// The same for one that a Trainer steps on its monitored value.
  SchedulerRef(torch::optim::ReduceLROnPlateauScheduler& scheduler);

  /// @cond internal
  explicit operator bool() const { return scheduler_ != nullptr; }
  Scheduler* operator->() const { return scheduler_.get(); }
  /// @endcond

 private:
  std::shared_ptr<Scheduler> scheduler_;
};

/// All that OptimizerFactory needs but the parameters. In JSON:
///
///     {"name": "adamw", "weight_decay": 0.1, "scheduler": {"scheduler_type": "cosine", ...}}
struct OptimizerConfig {
  std::string name = "adamw";                ///< The optimizer's name in the factory.
  OptionValues options;                      ///< Its options, such as "lr".
  std::optional<SchedulerConfig> scheduler;  ///< By default, the rate is constant.

  /// Reads JSON text. Throws c10::ValueError or c10::TypeError if it is not such a config.
  static OptimizerConfig from_json(std::string_view text);

  /// What `from_json` reads.
  std::string to_json() const;

  /// @cond internal
  /// The name as the factory knows it: "Fused_AdamW" is "adamw".
  std::string plain_name() const;

  /// `options`, with the scheduler's learning rate as "lr". Throws if it has another already.
  OptionValues options_with_learning_rate() const;
  /// @endcond
};

/// @cond internal
/// For an ArgumentParser: "name", the options of Stoker's optimizers, and the scheduler's under
/// "scheduler".
Arguments arguments_of(OptimizerConfig& config);
/// @endcond

/// Makes optimizers and their schedulers by name. Names ignore letter case, '-' and '_'.
///
///     auto [optimizer, scheduler] = OptimizerFactory::create({"lion", {{"lr", 1e-4}}}, model);
class OptimizerFactory {
 public:
  /// A parameter group, as a registered optimizer gets it.
  struct Group {
    std::vector<at::Tensor> parameters;  ///< Its parameters.
    OptionValues options;                ///< Its options by name.
  };

  /// What `create` returns.
  struct Made {
    std::unique_ptr<torch::optim::Optimizer> optimizer;    ///< Owns the state.
    std::unique_ptr<torch::optim::LRScheduler> scheduler;  ///< Refers to the optimizer.
  };

  /// Makes an optimizer of these groups.
  using MakeOptimizer =
      std::function<std::unique_ptr<torch::optim::Optimizer>(std::span<const Group>)>;

  /// Makes a scheduler for an optimizer.
  using MakeScheduler = std::function<std::unique_ptr<torch::optim::LRScheduler>(
      torch::optim::Optimizer&, const SchedulerConfig&)>;

  /// Whether weight decay applies to a parameter. Those that it spares get a group of their own.
  using DecayMask = std::function<bool(const std::string& name, const at::Tensor& parameter)>;

  /// Makes the config's optimizer and scheduler for these parameters. Throws c10::ValueError for an
  /// unknown name.
  static Made create(const OptimizerConfig& config, const NamedTensors& parameters,
                     const DecayMask& weight_decay_mask = {});

  /// The same for all of a model's parameters.
  static Made create(const OptimizerConfig& config, const ModelRef& model,
                     const DecayMask& weight_decay_mask = {}) {
    return create(config, model->parameters(), weight_decay_mask);
  }

  /// Adds an optimizer that configs can name. Throws if the name is taken.
  static void register_optimizer(const std::string& name, MakeOptimizer make);

  /// Adds a scheduler that configs can name. Throws if the name is taken.
  static void register_scheduler(const std::string& name, MakeScheduler make);
};

}  // namespace stoker
