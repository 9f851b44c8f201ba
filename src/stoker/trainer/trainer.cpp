#include "stoker/trainer/trainer.h"

#include <c10/util/ScopeExit.h>

#include "stoker/checkpoint/weights.h"
#include "stoker/optim/saved.h"
#include "stoker/trainer/loop.h"
#include "stoker/trainer/settings.h"

namespace stoker {

using checkpoint::Part;

Trainer::Trainer(Accelerator accelerator, Task task, TrainerConfig config)
    : Trainer(std::make_shared<Accelerator>(std::move(accelerator)), std::move(task),
              std::move(config)) {}

Trainer::Trainer(std::shared_ptr<Accelerator> accelerator, Task task, TrainerConfig config)
    : accelerator_(std::move(accelerator)), task_(std::move(task)), config_(std::move(config)) {
  TrainerConfig::options().validate(config_);
  TORCH_CHECK_VALUE(accelerator_, "the Accelerator is a null pointer");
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
  if (task_.swa)
    parts.push_back(
        {"swa", accelerator_->with_shards(optim::saved(*task_.swa)), Part::IfAbsent::ignore});
  parts.push_back({"trainer", Stateful::of(progress_), Part::IfAbsent::ignore});
  parts.push_back({"settings",
                   {[this] { return given_settings_; }, [](const State& /*then*/) {}},
                   Part::IfAbsent::ignore});
  return parts;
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
  best_weights_ = {};
  if (progress_.best && progress_.best->place == progress_.place && !config_.run_dir) {
    best_weights_ = validated_weights();
  }
  is_ahead_of_run_dir_ = true;
}

void Trainer::load_best() {
  checkpoint::writer().wait();
  const auto on_disk = accelerator_->room_for_loading();
  accelerator_->meet("load_best()");
  const Stateful model =
      accelerator_->with_shards(checkpoint::weights_of(accelerator_->model_ref()));
  if (!best_weights_.is_none())
    return checkpoint::install_weights(model, best_weights_, "the best");
  const std::optional<Path> saved =
      config_.run_dir ? checkpoint::Series(*config_.run_dir).best() : std::nullopt;
  if (saved) {
    return checkpoint::install_weights(model, checkpoint::averaged_weights(*saved),
                                       io::quoted(*saved));
  }
  TORCH_CHECK_VALUE(
      config_.checkpoint_path && exists(Path(*config_.checkpoint_path)),
      "there are no best weights: ",
      progress_.best ? "they were not saved" : "no finite value has been monitored yet");
  checkpoint::install_weights(model, read_weights(*config_.checkpoint_path),
                              io::quoted(*config_.checkpoint_path));
}

}  // namespace stoker
