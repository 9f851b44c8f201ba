#include "stoker/engine/accelerator.h"

#include <ATen/DeviceAccelerator.h>
#include <ATen/ops/full_like.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <unordered_set>

#include "stoker/core/span.h"
#include "stoker/data/host_to_device.h"
#include "stoker/dispatch/graph.h"
#include "stoker/dispatch/scope.h"
#include "stoker/distributed/parallel.h"
#include "stoker/engine/budget_keeper.h"
#include "stoker/engine/loop_checker.h"
#include "stoker/engine/other_gradients.h"
#include "stoker/engine/pass_settings.h"
#include "stoker/engine/update_tracker.h"
#include "stoker/engine/window.h"
#include "stoker/hardware/device.h"
#include "stoker/optim/averages.h"
#include "stoker/optim/swa.h"
#include "stoker/optim/trainable.h"
#include "stoker/precision/casts.h"
#include "stoker/profile/stopwatch.h"
#include "stoker/runtime/kernel_choice.h"

namespace stoker {
namespace {

/// An optimizer may hold more than the model's parameters, such as a loss's temperature, or fewer.
/// If it holds none of them, it was built for something else.
void check_belongs(const NamedTensors& parameters, const std::vector<at::Tensor>& held,
                   const char* holder) {
  std::unordered_set<const c10::TensorImpl*> models;
  for (const auto& named : parameters) models.insert(named.second.unsafeGetTensorImpl());
  const bool any = std::ranges::any_of(held, [&](const at::Tensor& tensor) {
    return models.contains(tensor.unsafeGetTensorImpl());
  });
  TORCH_CHECK_VALUE(any, "the ", holder, " was built on another model: none of its ", held.size(),
                    " parameters is among this model's ", parameters.size(),
                    "; build it from this model, after any copying or replacing of layers");
}

/// In fp16, squared gradients and a usual epsilon are zero, and a step would divide by that.
void check_can_step_fp16(const Optimizer& optimizer, const Precision& precision) {
  const bool has_fp16 =
      precision.weights ? precision.weights == at::kHalf
                        : std::ranges::any_of(optimizer.parameters(), [](const at::Tensor& weight) {
                            return weight.requires_grad() && weight.scalar_type() == at::kHalf;
                          });
  TORCH_CHECK_VALUE(
      !has_fp16 || optimizer.is_stokers() || optimizer.name() == "SGD", optimizer.name(),
      " would keep its state in fp16, as the weights are, which is too narrow; use one "
      "of Stoker's optimizers, or keep the weights in fp32 and set dtype='fp16'");
}

void check_interval(const SchedulerRef& scheduler, const AcceleratorConfig& config) {
  TORCH_CHECK_VALUE(!scheduler || config.scheduler_interval || !scheduler->usually_counts_epochs(),
                    scheduler->name(),
                    " usually counts epochs, but may count updates; set "
                    "scheduler_interval to 'epoch' or to 'update'");
}

std::vector<at::Tensor> weights_of(EMA& ema) {
  std::vector<at::Tensor> weights;
  for (const auto& entry : ema.averages().entries_to_update()) weights.push_back(entry.weight);
  return weights;
}

/// Unless a device is named outright, each rank of a machine takes its own.
at::Device device_for(const AcceleratorConfig& config, std::optional<at::Device> wanted) {
  const at::Device device = choose_device(wanted);
  const bool is_named = wanted && wanted->has_index();
  if (device.is_cpu() || config.mesh_of_job().ranks() == 1) return device;
  const auto index =
      static_cast<c10::DeviceIndex>(distributed::local_rank().value_or(device.index()));
  const at::Device own = is_named ? device : choose_device(at::Device(device.type(), index));
  at::accelerator::setDeviceIndex(own.index());
  return own;
}

}  // namespace

Accelerator::Accelerator(ModelRef model, OptimizerRef optimizer, AcceleratorConfig config,
                         Attachments attachments)
    : model_(std::move(model)),
      optimizer_(std::move(optimizer)),
      config_(std::move(config)),
      attachments_(std::move(attachments)),
      device_(device_for(config_, attachments_.device)),
      stopwatch_(std::make_shared<profile::Stopwatch>(!device_.is_cpu())),
      window_(std::make_shared<Window>(optimizer_)),
      checker_(std::make_shared<LoopChecker>()),
      buffers_(model_),
      added_groups_(optim::saved_added_groups(optimizer_, model_)) {
  config_.validate();
  check_interval(attachments_.scheduler, config_);
  runtime::fastest_isa();  // A bad STOKER_CPU is refused here, and not in the middle of a step.
  precision_ = Precision::choose(config_.dtype, *model_, device_);
  if (rounds_to_tf32(config_, *model_)) precision_.allow_tf32(device_);
  compilation_ =
      Compilation::choose(config_, precision_, device_, attachments_.obstacle_to_compiling);
  std::optional<LossScaleConfig> scaling = attachments_.loss_scale;
  if (!scaling && precision_.needs_loss_scale) scaling.emplace();
  tracker_ = std::make_shared<UpdateTracker>(model_, scaling);
  const NamedTensors parameters = model_->parameters();
  check_belongs(parameters, optimizer_->parameters(), "optimizer");
  check_can_step_fp16(*optimizer_, precision_);
  if (attachments_.ema) {
    check_belongs(parameters, weights_of(*attachments_.ema), "EMA");
    hold_on_ema_ = attachments_.ema->take_over();
  }

  dispatch::install_pool();
  join_ranks();
  if (attachments_.loader) cursor_.attach(attachments_.loader, data_settings());
  if (precision_.weights) cast_weights(*model_, *precision_.weights);
  dispatch::ScopeSettings settings = scope_settings_for(config_, precision_, device_);
  // Compiled code reads memory by itself, and chooses its own layouts.
  settings.channels_last = settings.channels_last && !compilation_.is_on;
  scope_settings_ = std::make_shared<dispatch::ScopeSettings>(std::move(settings));
  place_model();
  // A budget has no room for them, and ranks write their sums over them.
  if (!keeper_ && !parallel_) window_->keep_table_gradients();
}

Tree Accelerator::prepare(const Tree& batch) const { return prepared(batch, device_, precision_); }

at::Tensor Accelerator::step(const Tree& batch, const Forward& forward) {
  at::Tensor mean;
  discarding_window_on_error([&] {
    const Window::InPlace in_place(*window_);
    note_window_start();
    last_output_ = {};
    const auto on_gpu = apply_gpu_settings(config_, device_);
    std::optional<profile::Lap> lap(std::in_place, *stopwatch_, profile::Phase::move_batch);
    const data::HostToDeviceCopy arrival(batch, device_);
    const Tree moved = prepare(arrival.batch());
    lap.emplace(*stopwatch_, profile::Phase::forward);
    Outcome outcome = keeper_ ? run_within_budget(moved, forward) : run(moved, forward);
    lap.reset();
    last_output_ = std::move(outcome.output);
    mean = widened(outcome.loss.mean.detach()).squeeze();
    if (weighs_batches() && !own_count(last_output_) && !moved.find("labels")) {
      guessed_counts_.note(moved);
    }
    checker_->after_step(window_->weigh(outcome.loss.count));
    count_in(outcome.loss.count);
    update_if_full();
  });
  return mean;
}

Outcome Accelerator::run(const Tree& batch, const Forward& forward) {
  const auto in_scope = [&](const Tree& inputs) {
    const dispatch::Scope tuned(scope_settings_);
    return outcome_of(forward, inputs, precision_);
  };
  std::shared_ptr<void> on_the_mesh;
  if (parallel()) {
    const auto copy = [](const at::Tensor& tensor) { return tensor.detach().clone(); };
    parallel_->check_first(
        batch, [&] { return in_scope(batch.map(copy)).loss.mean; },
        precision_.coarsest == at::kFloat ? 1e-3 : 3e-2);
    on_the_mesh = parallel_->enter_forward();
  }
  Outcome outcome = in_scope(batch);
  const bool is_last =
      is_on_last_batch_ || window_->micro_batches() + 1 >= config_.grad_accum_steps;
  const std::shared_ptr<void> sums =
      parallel_ && is_last ? parallel_->sum_early(window_->parameters()) : nullptr;
  differentiate(outcome.loss, /*retain_graph=*/false);
  return outcome;
}

void Accelerator::backward(const at::Tensor& loss, double count, bool retain_graph) {
  discarding_window_on_error([&] {
    const Loss given{loss, count};
    given.validate();
    const Window::InPlace in_place(*window_);
    checker_->before_backward(*window_, config_.grad_accum_steps);
    const auto on_gpu = apply_gpu_settings(config_, device_);
    const std::shared_ptr<void> within_budget = keeper_ ? keeper_->enter_backward() : nullptr;
    differentiate(given, retain_graph);
    checker_->after_backward(*window_, window_->weigh(count));
    count_in(count);
  });
}

void Accelerator::take_gradients(double weight) {
  std::vector<at::Tensor> gradients = optimizer_->parameters();
  for (at::Tensor& entry : gradients) entry = at::Tensor(entry.grad());
  const Window::InPlace in_place(*window_);
  buffers_.drop();  // They are the other Accelerator's to put back.
  window_->add_gradients(gradients, weight > 0 ? weigh(weight) / weight * loss_factor() : 0);
  count_in(weight);
}

void Accelerator::note_window_start() {
  if (has_open_window()) return;
  buffers_.drop();
  buffers_.take_if_none();
}

bool Accelerator::weighs_batches() const {
  return config_.grad_accum_steps > 1 || data_ranks() > 1;
}

void Accelerator::check_step_by_hand() const {
  const SchedulerRef& scheduler = attachments_.scheduler;
  const bool has_duties =
      (scheduler && !scheduler->follows_metric()) || attachments_.ema || parallel_;
  if (has_open_window() || (has_duties && tracker_->attempts() == 0))
    LoopChecker::refuse_step_by_hand();
}

void Accelerator::adopt(SWA& swa) const {
  std::vector<at::Tensor> averaged;
  for (const auto& named : swa.model().parameters()) averaged.push_back(named.second);
  check_belongs(model_->parameters(), averaged, "SWA");
  if (parallel_) parallel_->placement().split_alike(swa.state_dict().averages);
  swa.attach_optimizer(optimizer_);
}

void Accelerator::turn_dropout_off() {
  dispatch::ScopeSettings settings = *scope_settings_;
  settings.without_dropout = true;
  scope_settings_ = std::make_shared<dispatch::ScopeSettings>(std::move(settings));
}

void Accelerator::discarding_window_on_error(c10::function_ref<void()> work) {
  try {
    work();
  } catch (...) {
    discard();
    throw;
  }
}

double Accelerator::weigh(double count) {
  if (parallel()) window_->use_unit(parallel_->unit(count));
  return window_->weigh(count);
}

void Accelerator::differentiate(const Loss& loss, bool retain_graph) {
  const profile::Lap lap(*stopwatch_, profile::Phase::backward);
  // The mean over nothing is NaN, and must not reach the gradients.
  const double weight = weigh(loss.count);
  const bool is_needed_anyway = (parallel_ && parallel_->needs_every_backward()) ||
                                (optimizer_->holds_gradients() && loss.mean.requires_grad());
  if (weight == 0 && !is_needed_anyway) return;
  const double factor = weight * loss_factor();
  std::optional<UnscaledGradients> of_others;
  if (loss_scale()) of_others.emplace(loss.mean, *model_, window_->parameters(), loss_factor());
  const auto backward = [&] {
    const Span in_trace(phase::kBackward);
    const dispatch::Autocast off(device_.type(), std::nullopt);  // The caller may be in a scope.
    const at::Tensor wide = widened(loss.mean);
    if (weight == 0) dispatch::zero_gradients_of_numbers(wide);
    wide.backward(at::full_like(wide, factor), retain_graph);
  };
  parallel_ ? parallel_->backward(backward) : backward();
  if (of_others) other_leaves_ = of_others->finish();
}

void Accelerator::count_in(double count) {
  last_count_ = count;
  window_->add(count);
  stopwatch_->count_step();
  attachments_.host->check_interrupt();
}

}  // namespace stoker
