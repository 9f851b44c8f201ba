// How a run begins: whatever can be refused is refused here, before any training is done.

#include <algorithm>

#include "stoker/engine/update_tracker.h"
#include "stoker/io/checksum.h"
#include "stoker/trainer/direction.h"
#include "stoker/trainer/loop.h"
#include "stoker/trainer/settings.h"

namespace stoker::trainer {

Loop::Loop(Trainer& trainer, std::optional<int64_t> epochs)
    : trainer_(trainer),
      accelerator_(trainer.accelerator()),
      progress_(trainer.progress_),
      config_(trainer.config_),
      epochs_(epochs) {
  Task& task = trainer.task_;
  if (!task.train_loader) task.train_loader = accelerator_.cursor().batches();
  monitor_ = config_.monitor == "val_loss" && !task.val_loader ? "train_loss" : config_.monitor;
  // The program may change its working directory while it runs.
  if (config_.run_dir) run_dir_ = absolute(Path(*config_.run_dir));
  if (config_.checkpoint_path) config_.checkpoint_path = absolute(Path(*config_.checkpoint_path));
  check_set_up();
  mode_ = direction_of(config_, accelerator_.attachments().scheduler);
  if (accelerator_.config().verbose) bar_.emplace(accelerator_.attachments().host);
  accelerator_.cursor().attach(task.train_loader, accelerator_.data_settings());

  accelerator_.ranks("the start of fit()").together([&] {
    if (!accelerator_.is_main_process()) return;
    if (run_dir_) claim(*run_dir_);
    if (config_.checkpoint_path) io::check_writable(*config_.checkpoint_path);
  });
  if (run_dir_) {
    checkpoint::check_can_save(checkpoint::gather(trainer.parts()));
    if (!trainer.is_ahead_of_run_dir_) resume(*run_dir_);
  }
  trainer.is_ahead_of_run_dir_ = true;
  trainer.is_asked_to_stop_ = false;
  if (const std::string goal = mode_ + " " + monitor_; progress_.goal != goal) {
    progress_.goal = goal;
    progress_.best.reset();
    progress_.checks_since_best = 0;
    trainer.best_weights_.hold({});
  }
  if (run_dir_) {
    const auto identity = data_identity();
    if (std::ranges::count(progress_.data, identity) == 0) progress_.data.push_back(identity);
  }
  is_unsaved_ = !trainer.saver_.wait();
  attempts_booked_ = accelerator_.tracker().attempts();
  if (accelerator_.is_main_process() && (run_dir_ || trainer.run_id_.empty()))
    trainer.run_id_ = logging::run_id(run_dir_);
  accelerator_.hold_scheduler(task.swa && task.swa->count() > 0);
}

void Loop::check_set_up() const {
  TrainerConfig::options().validate(config_);
  const Task& task = trainer_.task_;
  TORCH_CHECK_VALUE(task.train_loader, "the Trainer has no train_loader; pass one, or call run()");
  TORCH_CHECK_VALUE(task.val_loader || !monitor_.starts_with("val_"), "monitor='", monitor_,
                    "' needs validation; pass a val_loader");
  TORCH_CHECK_VALUE(monitor_.starts_with("val_") || monitor_.starts_with("train_"), "monitor='",
                    monitor_, "' must begin with 'val_' or 'train_'; did you mean 'val_", monitor_,
                    "'?");
}

void Loop::claim(const Path& run_dir) {
  lock_.emplace(run_dir);
  const std::vector<Path> earlier = checkpoint::Series(run_dir).checkpoints();
  TORCH_CHECK_VALUE(config_.resume || earlier.empty() || !trainer_.run_id_.empty(),
                    "resume=False, but ", io::quoted(run_dir),
                    " holds another run's checkpoints; remove it, or choose "
                    "another run_dir");
  TORCH_CHECK_VALUE(!checkpoint::Manifest::is_in(run_dir), io::quoted(run_dir),
                    " has a manifest, so is a checkpoint and not a run's directory; pass it to "
                    "load(), and choose another run_dir");
  if (!trainer_.is_ahead_of_run_dir_ || earlier.empty()) return;
  // Its saves would be pruned in favour of later ones, and the next start would resume from those.
  TORCH_CHECK_VALUE(checkpoint::Series::place_of(earlier.front()) <= progress_.place,
                    "this Trainer was loaded at update ", progress_.place.updates, ", but ",
                    io::quoted(earlier.front()),
                    " is later; leave out load() to resume from that, or choose another run_dir");
}

std::pair<std::string, std::string> Loop::data_identity() const {
  const BatchesRef& loader = trainer_.task_.train_loader;
  return {loader->signature(), io::to_hex(io::crc32c(loader->fingerprint()))};
}

/// A second fold or a second point of a sweep must not get the first one's weights and history.
void Loop::check_is_this_job(const State& saved, const std::vector<std::string>& changes) const {
  const State* own = saved.find("trainer");
  if (!own || !run_dir_) return;
  Progress then;
  then.load_state_dict(*own);
  // A script's earlier calls are past their limit when it is run again, and not at it.
  const bool is_complete =
      (epochs_ == then.epoch && saved["data"]["batch"].count() == 0 && !then.is_epoch_over) ||
      config_.max_updates == then.place.updates ||
      (config_.early_stopping_patience &&
       then.checks_since_best >= std::max<int64_t>(*config_.early_stopping_patience, 1));
  const auto identity = data_identity();
  const bool is_known = then.data.empty() || std::ranges::count(then.data, identity) > 0;
  // Data of another size has grown or is batched anew, which a run may go on with.
  const bool has_known_size = std::ranges::any_of(
      then.data, [&](const auto& loader) { return loader.first == identity.first; });
  TORCH_CHECK_VALUE(is_known || !(has_known_size || is_complete), io::quoted(*run_dir_),
                    " holds a run on other data than this train_loader's ", identity.first,
                    "; choose another run_dir, or seed whatever makes or splits the data, or call "
                    "load() on the directory first to go on with this data");
  TORCH_CHECK_VALUE(changes.empty() || !is_complete, io::quoted(*run_dir_),
                    " holds a complete run, so the change of ", c10::Join(", ", changes),
                    " would train nothing; choose another run_dir, or raise epochs or max_updates");
}

void Loop::resume(const Path& run_dir) {
  const auto on_disk = accelerator_.room_for_loading();
  const checkpoint::RankGroup ranks = accelerator_.ranks("resuming");
  std::optional<checkpoint::Loaded> loaded;
  ranks.together([&] {
    if (ranks.leads()) loaded = checkpoint::Series(run_dir).recover();
  });
  const std::string chosen =
      accelerator_
          .all_gather_object("resuming", loaded ? loaded->directory.filename().string() : "")[0]
          .text();
  if (chosen.empty()) return;
  if (!loaded) loaded = checkpoint::Series(run_dir).load(chosen);
  const Changes changes = apply_changed_settings(loaded->parts, trainer_.given_settings_);
  ranks.together([&] {
    if (ranks.leads()) check_is_this_job(loaded->parts, changes.descriptions);
  });
  trainer_.restore(loaded->parts, "the checkpoint " + io::quoted(loaded->directory));
  trainer_.saver_.set_has_best(true);
  const SWA* swa = trainer_.task_.swa;
  if (changes.touch_scheduler && (!swa || swa->count() == 0)) {
    accelerator_.attachments().scheduler->refresh_learning_rates();
  }
  say(c10::str("Resuming from ", loaded->directory.string(),
               changes.descriptions.empty() ? "" : " with ",
               c10::Join(", ", changes.descriptions)));
}

}  // namespace stoker::trainer
