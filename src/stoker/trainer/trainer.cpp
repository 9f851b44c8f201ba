#include "stoker/trainer.h"

#include <c10/util/ScopeExit.h>

#include "stoker/checkpoint/series.h"
#include "stoker/trainer/loop.h"

namespace stoker {
namespace {

/// Throws unless the average is of this model, and lets it set the optimizer's learning rate.
void adopt(SWA& swa, engine::Engine& engine) {
  std::vector<at::Tensor> averaged;
  for (const auto& named : swa.model().parameters()) averaged.push_back(named.second);
  engine.context.check_belongs(averaged, "SWA");
  if (const auto* split = engine.strategy->placement())
    split->split_alike(swa.state_dict().averages);
  swa.attach_optimizer(engine.context.optimizer);
}

}  // namespace

using trainer::as_step;

Trainer::Trainer(Accelerator accelerator, Task task, TrainerConfig config)
    : Trainer(std::make_shared<Accelerator>(std::move(accelerator)), std::move(task),
              std::move(config)) {}

Trainer::Trainer(std::shared_ptr<Accelerator> accelerator, Task task, TrainerConfig config)
    : accelerator_(std::move(accelerator)), task_(std::move(task)), config_(std::move(config)) {
  TORCH_CHECK_VALUE(accelerator_, "the Accelerator is a null pointer");
  TrainerConfig::options().validate(config_);
  if (task_.swa) adopt(*task_.swa, accelerator_->engine());
  run_ = std::make_unique<trainer::Run>(*this);
}

Trainer::~Trainer() = default;

History Trainer::fit() {
  return fit_until(config_.max_updates ? config_.epochs : config_.epochs.value_or(1));
}

History Trainer::run(int64_t epochs, BatchesRef loader, BatchesRef val_loader) {
  at_least(0).check("n_epoch", epochs);
  task_.train_loader = std::move(loader);
  if (val_loader) task_.val_loader = std::move(val_loader);
  return fit_until(run_->planned_epochs + epochs);
}

History Trainer::fit_until(std::optional<int64_t> epochs) {
  TORCH_CHECK(!std::exchange(run_->is_fitting, true), "the Trainer is running already");
  const auto done = c10::make_scope_exit([&] { run_->is_fitting = false; });
  engine::Engine& engine = run_->engine;
  if (!task_.train_loader) task_.train_loader = engine.cursor.batches();
  auto options =
      trainer::FitOptions::of(config_, epochs, task_, engine.context.attachments.scheduler);
  engine.epochs.attach(task_.train_loader);
  trainer::Loop(*run_, std::move(options)).run();
  run_->has_fitted = true;
  run_->planned_epochs = std::min(epochs.value_or(epoch()), epoch());
  return history();
}

Metrics Trainer::validate(const BatchesRef& loader) { return run_->evaluator.validate(loader); }

std::vector<Tree> Trainer::inference(const BatchesRef& loader) {
  return run_->evaluator.inference(loader);
}

void Trainer::load_best() { run_->best.install(); }

void Trainer::save(const Path& directory, bool background) {
  run_->engine.checkpointer.save(run_->state.parts(), directory, background);
}

void Trainer::load(const Path& directory) {
  run_->check_can_load();
  const Path found = checkpoint::locate(directory);
  const auto on_disk = run_->engine.checkpointer.spill_reads();
  run_->load(checkpoint::read(found, {}, run_->engine.checkpointer.frozen_weights()), found);
}

Tree Trainer::predict_step(const Tree& batch) {
  return task_.forward_fn ? task_.forward_fn(batch) : test_step(batch);
}

Tree Trainer::train_step(const Tree& batch) {
  TORCH_CHECK_VALUE(task_.forward_fn,
                    "the Trainer has no forward_fn; give one, or override train_step");
  const Tree output = task_.forward_fn(batch);
  return as_step(task_.loss_fn ? task_.loss_fn(output, batch) : output);
}

Tree Trainer::test_step(const Tree& batch) {
  const Tree output = task_.forward_fn ? task_.forward_fn(batch) : train_step(batch);
  const Tree::Dict loss = as_step(task_.loss_fn ? task_.loss_fn(output, batch) : output);
  if (!task_.metric_fn) return loss;
  const dispatch::Autocast exact(accelerator_->device().type(), std::nullopt);
  const Tree metrics = task_.metric_fn(
      output.map([&](const at::Tensor& leaf) { return run_->engine.context.as_output(leaf); }),
      batch);
  TORCH_CHECK_TYPE(metrics.as<Tree::Dict>(), "metric_fn must give a dict, but gave ",
                   metrics.describe());
  Tree::Dict step = *metrics.as<Tree::Dict>();
  for (auto& [name, value] : step) {
    const auto* tensor = value.as<at::Tensor>();
    TORCH_CHECK_TYPE(tensor ? tensor->numel() == 1 : value.as<double>() != nullptr, "metric_fn's '",
                     name, "' must be one number, but is ", value.describe(), "; take its mean");
    if (tensor) value = tensor->squeeze();
  }
  for (const auto& entry : loss) {
    if (!metrics.find(entry.first)) step.push_back(entry);
  }
  return step;
}

Tree Trainer::run_batch(const Tree& batch) {
  accelerator_->step(batch, [this](const Tree& prepared) { return train_step(prepared); });
  return as_step(accelerator_->last_output());
}

void Trainer::add_on(const std::shared_ptr<AddOn>& add_on) {
  TORCH_CHECK_VALUE(add_on, "the add-on is a null pointer");
  TORCH_CHECK(!run_->is_fitting, "an add-on cannot be added during a run; add it before");
  add_on->on_attach(*this);
  run_->callbacks.add(add_on);
}

void Trainer::add_logger(std::shared_ptr<Logger> logger) {
  TORCH_CHECK_VALUE(logger, "the logger is a null pointer");
  TORCH_CHECK(!run_->is_fitting, "a logger cannot be added during a run; add it before");
  run_->loggers.push_back(std::move(logger));
}

void Trainer::log(const Metrics& values) {
  run_->log_entries.add(values, trainer::LogEntries::kHook);
}
void Trainer::stop() { run_->is_asked_to_stop = true; }
int64_t Trainer::epoch() const { return run_->progress.epoch; }
const std::optional<Best>& Trainer::best() const { return run_->progress.best; }
bool Trainer::has_stopped_early() const { return run_->best.has_stopped_early(); }

History Trainer::history() const {
  History history = run_->progress.history;
  if (!run_->progress.of_epoch.values().empty()) {
    trainer::Progress::record(history, epoch(), run_->epoch_summary());
  }
  return history;
}

}  // namespace stoker
