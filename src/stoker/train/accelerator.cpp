#include "stoker/train/accelerator.h"

#include <ATen/DeviceAccelerator.h>
#include <ATen/ops/full_like.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <unordered_set>

#include "stoker/distributed/parallel.h"
#include "stoker/hardware/device.h"
#include "stoker/memory/graph.h"
#include "stoker/optim/swa.h"
#include "stoker/optim/update.h"
#include "stoker/precision/casts.h"
#include "stoker/runtime/kernel_choice.h"
#include "stoker/runtime/pool.h"
#include "stoker/train/budget_keeper.h"
#include "stoker/train/setting.h"
#include "stoker/train/window.h"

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

std::string name_in(const Model& model, const at::Tensor& parameter) {
  for (const auto& [name, candidate] : model.parameters()) {
    if (candidate.is_same(parameter)) return "'" + name + "'";
  }
  return c10::str("a parameter of shape ", parameter.sizes(), " outside the model");
}

}  // namespace

Accelerator::Accelerator(ModelRef model, OptimizerRef optimizer, AcceleratorConfig config,
                         Attachments attachments)
    : model_(std::move(model)),
      optimizer_(std::move(optimizer)),
      config_(std::move(config)),
      attachments_(std::move(attachments)),
      device_(device_for(config_, attachments_.device)),
      window_(std::make_shared<Window>(optimizer_)) {
  config_.validate();
  runtime::widest_isa();  // A bad STOKER_CPU is refused here, and not in the middle of a step.
  precision_ = Precision::choose(config_.dtype, *model_, device_);
  if (attachments_.loss_scale || precision_.needs_loss_scale) {
    loss_scale_.emplace(attachments_.loss_scale.value_or(LossScaleConfig()));
  }
  const NamedTensors parameters = model_->parameters();
  check_belongs(parameters, optimizer_->parameters(), "optimizer");
  check_can_step_fp16(*optimizer_, precision_);
  if (attachments_.ema) {
    check_belongs(parameters, weights_of(*attachments_.ema), "EMA");
    hold_on_ema_ = attachments_.ema->take_over();
  }

  runtime::pool::install();
  join_ranks();
  if (attachments_.loader) cursor_.attach(attachments_.loader, data_settings());
  if (precision_.weights) cast_weights(*model_, *precision_.weights);
  scope_settings_ =
      std::make_shared<runtime::ScopeSettings>(scope_settings_for(config_, precision_, device_));
  place_model();
}

Tree Accelerator::prepare(const Tree& batch) const { return prepared(batch, device_, precision_); }

at::Tensor Accelerator::step(const Tree& batch, const Forward& forward) {
  at::Tensor mean;
  discarding_window_on_error([&] {
    const Window::Turn turn(*window_);
    last_output_ = {};
    const Tree moved = prepare(batch);
    Outcome outcome = keeper_ ? run_within_budget(moved, forward) : run(moved, forward);
    last_output_ = std::move(outcome.output);
    mean = widened(outcome.loss.mean.detach()).squeeze();
    count_in(outcome.loss.count);
    update();
  });
  return mean;
}

Outcome Accelerator::run(const Tree& batch, const Forward& forward) {
  const auto in_scope = [&](const Tree& inputs) {
    const runtime::Scope tuned(scope_settings_);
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
    const Window::Turn turn(*window_);
    const std::shared_ptr<void> within_budget = keeper_ ? keeper_->enter_backward() : nullptr;
    differentiate(given, retain_graph);
    count_in(count);
  });
}

void Accelerator::update() {
  if (window_->micro_batches() == 0) return;
  const bool ends_pass = std::exchange(is_on_last_batch_, false);
  if (ends_pass || window_->micro_batches() >= config_.grad_accum_steps) return request_update();
  window_->hold_gradients();
}

void Accelerator::flush() {
  if (has_open_window()) request_update();
  meet("flush(), or the end of a pass over the loader");
}

bool Accelerator::has_open_window() const { return window_->micro_batches() > 0; }

void Accelerator::request_update() { parallel() ? parallel_->request_update() : close_window(); }

void Accelerator::close_window() {
  discarding_window_on_error([&] {
    const std::shared_ptr<void> with_shards = parallel_ ? parallel_->pause() : nullptr;
    const Window::Turn turn(*window_);
    // Weights, optimizer state, EMA and schedule move together or not at all.
    attachments_.host->without_interrupts([&] {
      const double scale = parallel_
                               ? parallel_->sum_window(window_->parameters(),
                                                       window_->total_count(), has_open_window())
                               : window_->gradient_scale();
      if (scale > 0) apply_window(scale);
      window_->close();
    });
    if (keeper_) keeper_->after_update();
  });
}

void Accelerator::discard() {
  window_->close();
  if (parallel_) parallel_->drop_window();
}

void Accelerator::end_epoch() {
  flush();
  step_scheduler("epoch");
}

void Accelerator::step_scheduler(std::string_view interval) const {
  const SchedulerRef& scheduler = attachments_.scheduler;
  if (!scheduler || is_scheduler_held_ || scheduler->follows_metric()) return;
  if (config_.scheduler_interval != interval) return;
  scheduler->undo_manual_steps(*optimizer_);
  scheduler->step();
}

void Accelerator::step_scheduler_on(double value) const {
  const SchedulerRef& scheduler = attachments_.scheduler;
  if (scheduler && !is_scheduler_held_ && scheduler->follows_metric()) scheduler->step_on(value);
}

void Accelerator::adopt(SWA& swa) const {
  std::vector<at::Tensor> averaged;
  for (const auto& named : swa.model().parameters()) averaged.push_back(named.second);
  check_belongs(model_->parameters(), averaged, "SWA");
  if (parallel_) parallel_->placement().split_alike(swa.state_dict().averages);
  swa.attach_optimizer(optimizer_);
}

void Accelerator::turn_dropout_off() {
  runtime::ScopeSettings settings = *scope_settings_;
  settings.without_dropout = true;
  scope_settings_ = std::make_shared<runtime::ScopeSettings>(std::move(settings));
}

void Accelerator::discarding_window_on_error(c10::function_ref<void()> work) {
  try {
    work();
  } catch (...) {
    discard();
    throw;
  }
}

void Accelerator::differentiate(const Loss& loss, bool retain_graph) {
  if (parallel()) window_->use_unit(parallel_->unit(loss.count));
  // The mean over nothing is NaN, and must not reach the gradients.
  const double weight = window_->weigh(loss.count);
  if (weight == 0 && !(parallel_ && parallel_->needs_every_backward())) return;
  const auto backward = [&] {
    const runtime::Autocast off(device_.type(), std::nullopt);  // The caller may be in a scope.
    const at::Tensor wide = widened(loss.mean);
    if (weight == 0) memory::zero_gradients_of_numbers(wide);
    wide.backward(at::full_like(wide, weight * loss_factor()), retain_graph);
  };
  parallel_ ? parallel_->backward(backward) : backward();
}

void Accelerator::count_in(double count) {
  last_count_ = count;
  window_->add(count);
  attachments_.host->check_interrupt();
}

void Accelerator::apply_window(double gradient_scale) {
  const runtime::Autocast off(device_.type(), std::nullopt);
  const SchedulerRef& scheduler = attachments_.scheduler;
  if (scheduler) scheduler->undo_manual_steps(*optimizer_);
  std::shared_ptr<void> within_budget = keeper_ ? keeper_->enter_update() : nullptr;
  optim::UpdateSettings settings{.gradient_scale = gradient_scale / loss_factor(),
                                 .max_grad_norm = config_.max_grad_norm,
                                 .fused = config_.fused_optimizer,
                                 .ema = attachments_.ema};
  if (parallel_) settings.norm = [&](auto parameters) { return parallel_->norm(parameters); };
  optim::UpdateResult result = optim::update(*optimizer_, window_->parameters(), settings);
  within_budget.reset();
  grad_norm_ = result.grad_norm;
  if (result.not_finite.defined()) return note_skip(result.not_finite);
  if (loss_scale_) loss_scale_->adjust(/*gradients_are_finite=*/true);

  if (result.gradients == 0) {
    TORCH_WARN(
        "Stoker updated nothing: the loss gave no gradient to any of the optimizer's "
        "parameters. If the model's parameters were replaced, build the optimizer and the "
        "Accelerator again.");
  }
  const bool is_first = update_method_.empty();
  if (is_first && has_open_window() && config_.gradient_checkpointing &&
      *scope_settings_->recomputed_blocks == 0) {
    TORCH_WARN(
        "gradient_checkpointing recomputed nothing. The forward pass must call the model's blocks "
        "within the Accelerator's scope, and a C++ model must mark them with stoker::block.");
  }
  if (is_first && result.rounds_to_nearest) {
    TORCH_WARN(optimizer_->name(), " steps 16-bit weights ", result.method,
               ", which rounds small changes away. Keep the weights in fp32 and set dtype='bf16', "
               "or use an optimizer that Stoker fuses.");
  }
  ++updates_;
  skips_in_a_row_ = 0;
  update_method_ = std::move(result.method);
  step_scheduler("update");
  if (is_first && config_.verbose) attachments_.host->print(report().summary());
}

void Accelerator::note_skip(const at::Tensor& parameter) {
  ++skipped_;
  last_not_finite_ = name_in(*model_, parameter);
  if (loss_scale_) {
    // Overflow is how the scale is found, and is a fault only when the scale can fall no further.
    const bool can_fall = !loss_scale_->is_at_minimum();
    loss_scale_->adjust(/*gradients_are_finite=*/false);
    if (can_fall) return;
  }
  if (++skips_in_a_row_ == kMaxSkipsInARow) {
    skips_in_a_row_ = 0;
    TORCH_CHECK(false, kMaxSkipsInARow, " updates in a row were skipped; the gradient of ",
                last_not_finite_, " is not finite. Check the data and lower the learning rate");
  }
  if (!std::exchange(has_warned_of_skips_, true)) {
    TORCH_WARN("Stoker skipped an update because the gradient of ", last_not_finite_,
               " is not finite. Further skips are counted in `skipped` and in report().");
  }
}

}  // namespace stoker
