#pragma once

// Optimizers, learning-rate schedules, and a factory of both. Each optimizer is a LibTorch one that
// also works alone.
//
//     stoker::FusedAdamW optimizer(model->parameters(), {.lr = 3e-4, .state_bits = 8});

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

/// An optimizer on the fused update. `torch::save` and `torch::load` use the format of LibTorch's
/// own optimizers, so that a file goes to and from the one with the same rule.
class FusedOptimizer : public torch::optim::Optimizer {
 public:
  /// Has no parameters until `add_group`. Both throw, naming the option, if one is not valid.
  FusedOptimizer(std::string_view name, const OptionValues& defaults);
  void add_group(std::vector<at::Tensor> parameters, const OptionValues& settings);

  at::Tensor step(LossClosure closure = nullptr) final;
  void save(torch::serialize::OutputArchive& archive) const override;
  /// Changes nothing unless the archive fits.
  void load(torch::serialize::InputArchive& archive) override;
};

template <class Options>
class OptimizerOf final : public FusedOptimizer {
 public:
  explicit OptimizerOf(std::vector<at::Tensor> parameters, const Options& settings = {})
      : FusedOptimizer(Options::kName, Options::options().values_of(settings)) {
    add_group(std::move(parameters), settings);
  }

  void add_group(std::vector<at::Tensor> parameters, const Options& settings) {
    FusedOptimizer::add_group(std::move(parameters), Options::options().values_of(settings));
  }

  /// May be changed between steps.
  Options& settings(size_t group = 0);
};

using FusedAdamW = OptimizerOf<options::AdamW>;
using Lion = OptimizerOf<options::Lion>;
using SGD = OptimizerOf<options::SGD>;
using RMSProp = OptimizerOf<options::RMSProp>;
using Adafactor = OptimizerOf<options::Adafactor>;
using Muon = OptimizerOf<options::Muon>;

namespace optim {

struct ParamState;

/// Why an optimizer must run its own step.
struct NotAdopted {
  std::string reason;
};

}  // namespace optim

/// The user's optimizer as the engine sees it. The user's object stays the only owner of settings
/// and state: they are read from it for every update and written back to it.
class Optimizer {
 public:
  virtual ~Optimizer() = default;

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
};

/// Takes a LibTorch optimizer, which must outlive whatever it is handed to, or an adapter.
class OptimizerRef {
 public:
  template <std::derived_from<Optimizer> Adapter>
  OptimizerRef(std::shared_ptr<Adapter> optimizer) : optimizer_(std::move(optimizer)) {}
  OptimizerRef(torch::optim::Optimizer& optimizer);

  Optimizer* operator->() const { return optimizer_.get(); }
  Optimizer& operator*() const { return *optimizer_; }

 private:
  std::shared_ptr<Optimizer> optimizer_;
};

/// The shape of a learning-rate schedule. The learning rate rises in a line from 0 over
/// `warmup_steps`, which count within `total_steps`. It then falls to `min_lr` at `total_steps`,
/// and stays there.
///
/// "onecycle" with no warm-up rises as torch's OneCycleLR does, and like it ends one step sooner.
struct Schedule {
  std::string name = "constant";
  int64_t warmup_steps = 0;
  std::optional<int64_t> total_steps;
  std::optional<double> max_lr;  ///< The highest group's peak; by default, its learning rate.
  double min_lr = 0;

  static const OptionTable<Schedule>& options();
  static std::span<const std::string_view> names();
  void check_together() const;

  /// Whether the step that makes `steps` leaves the learning rates alone, so that edits last.
  bool rests_at(int64_t steps) const;

  /// Each group's learning rate after `steps` updates. Groups keep the proportions of their
  /// `base_rates`.
  std::vector<double> rates(int64_t steps, const std::vector<double>& base_rates) const;
};

/// A schedule as OptimizerFactory and configuration files describe it.
struct SchedulerConfig {
  std::optional<std::string> scheduler_type;  ///< Nothing is "constant".
  double learning_rate = 5e-5;
  std::optional<double> learning_rate_end;
  std::optional<int64_t> warmup_steps;
  std::optional<int64_t> steps;

  static const OptionTable<SchedulerConfig>& options();

  /// Throws unless it describes one of Stoker's own schedules.
  Schedule schedule() const;
};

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

/// A LibTorch scheduler that follows a Schedule. Making it sets the first learning rates.
class LRSchedule final : public torch::optim::LRScheduler {
 public:
  LRSchedule(torch::optim::Optimizer& optimizer, Schedule schedule);

  struct StateDict {
    Schedule schedule;
    int64_t steps = 0;
    std::vector<double> base_rates;
  };
  const StateDict& state_dict() const { return state_; }
  /// Sets the optimizer's learning rates too, so that the two may be restored in either order.
  void load_state_dict(StateDict state);

  // What follows is for the Accelerator.

  /// `step` does nothing for as long as the result is kept.
  TakeoverGuard take_over() { return TakeoverGuard(driver_); }
  void advance();

 private:
  std::vector<double> get_lrs() override;

  torch::optim::Optimizer* scheduled_;
  StateDict state_;
  std::weak_ptr<TakeoverGuard::Token> driver_;
};

inline LRSchedule get_scheduler(std::string name, torch::optim::Optimizer& optimizer,
                                int64_t warmup_steps = 0,
                                std::optional<int64_t> total_steps = std::nullopt,
                                std::optional<double> max_lr = std::nullopt, double min_lr = 0) {
  return {optimizer, {std::move(name), warmup_steps, total_steps, max_lr, min_lr}};
}

inline LRSchedule create_cosine_schedule(torch::optim::Optimizer& optimizer, int64_t warmup_steps,
                                         int64_t total_steps) {
  return get_scheduler("cosine", optimizer, warmup_steps, total_steps);
}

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

/// Takes a LibTorch scheduler, which must outlive whatever it is handed to, an adapter, or nothing.
class SchedulerRef {
 public:
  SchedulerRef() = default;
  template <std::derived_from<Scheduler> Adapter>
  SchedulerRef(std::shared_ptr<Adapter> scheduler) : scheduler_(std::move(scheduler)) {}
  SchedulerRef(torch::optim::LRScheduler& scheduler);
  SchedulerRef(torch::optim::ReduceLROnPlateauScheduler& scheduler);

  explicit operator bool() const { return scheduler_ != nullptr; }
  Scheduler* operator->() const { return scheduler_.get(); }

 private:
  std::shared_ptr<Scheduler> scheduler_;
};

/// All that OptimizerFactory needs but the parameters. In JSON:
///
///     {"name": "adamw", "weight_decay": 0.1, "scheduler": {"scheduler_type": "cosine", ...}}
struct OptimizerConfig {
  std::string name = "adamw";
  OptionValues options;
  std::optional<SchedulerConfig> scheduler;

  static OptimizerConfig from_json(std::string_view text);
  std::string to_json() const;

  /// The name as the factory knows it: "Fused_AdamW" is "adamw".
  std::string plain_name() const;

  /// `options`, with the scheduler's learning rate as "lr". Throws if it has another already.
  OptionValues options_with_learning_rate() const;
};

/// For an ArgumentParser: "name", the options of Stoker's optimizers, and the scheduler's under
/// "scheduler".
Arguments arguments_of(OptimizerConfig& config);

/// Makes optimizers and their schedulers by name. Names ignore letter case, '-' and '_'.
///
///     auto [optimizer, scheduler] = OptimizerFactory::create({"lion", {{"lr", 1e-4}}}, model);
class OptimizerFactory {
 public:
  struct Group {
    std::vector<at::Tensor> parameters;
    OptionValues options;
  };

  struct Made {
    std::unique_ptr<torch::optim::Optimizer> optimizer;
    std::unique_ptr<torch::optim::LRScheduler> scheduler;
  };

  using MakeOptimizer =
      std::function<std::unique_ptr<torch::optim::Optimizer>(std::span<const Group>)>;
  using MakeScheduler = std::function<std::unique_ptr<torch::optim::LRScheduler>(
      torch::optim::Optimizer&, const SchedulerConfig&)>;

  /// Whether weight decay applies to a parameter. Those that it spares get a group of their own.
  using DecayMask = std::function<bool(const std::string& name, const at::Tensor& parameter)>;

  static Made create(const OptimizerConfig& config, const NamedTensors& parameters,
                     const DecayMask& weight_decay_mask = {});

  static Made create(const OptimizerConfig& config, const ModelRef& model,
                     const DecayMask& weight_decay_mask = {}) {
    return create(config, model->parameters(), weight_decay_mask);
  }

  /// These throw if the name is taken.
  static void register_optimizer(const std::string& name, MakeOptimizer make);
  static void register_scheduler(const std::string& name, MakeScheduler make);
};

}  // namespace stoker
