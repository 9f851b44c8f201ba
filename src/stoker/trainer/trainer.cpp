#include "stoker/trainer/trainer.h"

#include <c10/util/ScopeExit.h>

#include "stoker/optim/saved.h"
#include "stoker/optim/trainable.h"
#include "stoker/trainer/loop.h"
#include "stoker/trainer/settings.h"

namespace stoker {

namespace {

using checkpoint::Part;

std::shared_ptr<Accelerator> checked(std::shared_ptr<Accelerator> accelerator) {
  TORCH_CHECK_VALUE(accelerator, "the Accelerator is a null pointer");
  return accelerator;
}

/// For a part that the Trainer reads by itself, or not at all.
void load_nothing(const State& /*saved*/) {}

}  // namespace

Trainer::Trainer(Accelerator accelerator, Task task, TrainerConfig config)
    : Trainer(std::make_shared<Accelerator>(std::move(accelerator)), std::move(task),
              std::move(config)) {}

Trainer::Trainer(std::shared_ptr<Accelerator> accelerator, Task task, TrainerConfig config)
    : accelerator_(checked(std::move(accelerator))),
      task_(std::move(task)),
      config_(std::move(config)),
      evaluated_(*accelerator_),
      best_weights_(*accelerator_, evaluated_) {
  TrainerConfig::options().validate(config_);
  if (task_.swa) accelerator_->adopt(*task_.swa);
}

History Trainer::fit() {
  return run_until(config_.max_updates ? config_.epochs : config_.epochs.value_or(1));
}

History Trainer::run(int64_t epochs, BatchesRef loader, BatchesRef val_loader) {
  at_least(0).check("n_epoch", epochs);
  task_.train_loader = std::move(loader);
  if (val_loader) task_.val_loader = std::move(val_loader);
  return run_until(planned_epochs_ + epochs);
}

History Trainer::run_until(std::optional<int64_t> epochs) {
  TORCH_CHECK(!std::exchange(is_running_, true), "the Trainer is running already");
  const auto done = c10::make_scope_exit([&] { is_running_ = false; });
  trainer::Loop(*this, epochs).run();
  has_run_ = true;
  planned_epochs_ = std::min(epochs.value_or(progress_.epoch), progress_.epoch);
  return history();
}

void Trainer::add_on(const std::shared_ptr<AddOn>& add_on) {
  TORCH_CHECK_VALUE(add_on, "the add-on is a null pointer");
  TORCH_CHECK(!is_running_, "an add-on cannot be added during a run; add it before");
  add_on->on_attach(*this);
  add_ons_.push_back(add_on);
}

void Trainer::add_logger(std::shared_ptr<Logger> logger) {
  TORCH_CHECK_VALUE(logger, "the logger is a null pointer");
  TORCH_CHECK(!is_running_, "a logger cannot be added during a run; add it before");
  loggers_.push_back(std::move(logger));
}

bool Trainer::has_stopped_early() const {
  const std::optional<int64_t>& patience = config_.early_stopping_patience;
  return patience && progress_.checks_since_best >= std::max<int64_t>(*patience, 1);
}

Metrics Trainer::epoch_summary() const {
  const Metrics training = progress_.of_epoch.values();
  const double* loss = find_metric(training, "loss");
  Metrics summary{{"train_loss", loss ? *loss : NAN}};
  merge_metrics(summary, progress_.validation);
  summary.emplace_back("lr", accelerator_->optimizer().learning_rates().front());
  return summary;
}

History Trainer::history() const {
  History history = progress_.history;
  if (!progress_.of_epoch.values().empty()) {
    trainer::Progress::record(history, progress_.epoch, epoch_summary());
  }
  return history;
}

checkpoint::Parts Trainer::parts() {
  if (given_settings_.is_none()) given_settings_ = trainer::settings_of(*accelerator_);
  checkpoint::Parts parts = accelerator_->parts();
  progress_.book_windows(accelerator_->tracker());
  // The loop decides by the modes, even by those that a hook has left for evaluation.
  std::ranges::find(parts, "modes", &Part::name)->object =
      optim::saved_modes(accelerator_->model_ref());
  evaluated_.adapt(parts);
  if (task_.swa)
    parts.push_back(
        {"swa", accelerator_->with_shards(optim::saved(*task_.swa)), Part::IfAbsent::ignore});
  parts.push_back({"trainer", Stateful::of(progress_), Part::IfAbsent::ignore});
  parts.push_back({"log_names", Stateful::of(log_entries_), Part::IfAbsent::ignore});
  parts.push_back(
      {"settings", {[this] { return given_settings_; }, load_nothing}, Part::IfAbsent::ignore});
  const auto best = [this] {
    return is_best_to_be_saved() ? best_weights_.unless_current() : State();
  };
  parts.push_back({trainer::BestWeights::kPart, {best, load_nothing}, Part::IfAbsent::ignore});
  return parts;
}

/// A checkpoint that is made now takes the place of any other of this moment, and of one that
/// failed.
bool Trainer::is_best_to_be_saved() {
  if (!progress_.best || best_weights_.held().is_none()) return false;
  if (progress_.best->place == progress_.place) return true;
  saver_.wait();
  return config_.run_dir && !saver_.has_best();
}

void Trainer::save(const Path& directory, bool background) {
  accelerator_->save_parts(parts(), directory, background);
}

void Trainer::load(const Path& directory) {
  TORCH_CHECK(!is_running_, "a checkpoint cannot be loaded during a run; load it before");
  const Path found = checkpoint::locate(directory);
  const auto on_disk = accelerator_->room_for_loading();
  restore(checkpoint::read(found), "the checkpoint " + io::quoted(found));
  planned_epochs_ = progress_.epoch;
}

void Trainer::restore(const State& saved, const std::string& source) {
  accelerator_->load_parts(parts(), saved, source);
  if (!saved.find("trainer")) {  // An Accelerator's own checkpoint.
    const checkpoint::Place place{accelerator_->updates()};
    progress_ = {.epoch = accelerator_->epoch(),
                 .place = place,
                 .settled_update = place.updates,
                 .checked = place};
  }
  evaluated_.after_loading(saved);
  saver_.wait();
  saver_.set_has_best(false);
  const State* best = saved.find(trainer::BestWeights::kPart);
  best_weights_.hold(best ? *best : State());
  if (best_weights_.held().is_none() && progress_.best &&
      progress_.best->place == progress_.place) {
    best_weights_.keep();
  }
  is_ahead_of_run_dir_ = true;
}

void Trainer::load_best() {
  checkpoint::writer().wait();
  const auto on_disk = accelerator_->room_for_loading();
  accelerator_->barrier("load_best()");
  best_weights_.install(progress_.best, config_);
}

}  // namespace stoker
