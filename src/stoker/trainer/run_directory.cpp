#include "stoker/trainer/run_directory.h"

#include <c10/util/env.h>

#include <algorithm>
#include <chrono>
#include <cmath>

#include "stoker/checkpoint/series.h"
#include "stoker/hardware/launcher.h"
#include "stoker/io/checksum.h"
#include "stoker/logging/json_lines.h"
#include "stoker/trainer/base_model.h"
#include "stoker/trainer/settings.h"

namespace stoker::trainer {
namespace {

using Seconds = std::chrono::duration<double>;

/// A rank that gets SIGTERM may have one save to finish and another to make.
void warn_if_too_slow_for_torchrun(Seconds save) {
  if (!c10::utils::has_env("TORCHELASTIC_RUN_ID")) return;
  const int64_t grace = number_in("TORCH_ELASTIC_SHUTDOWN_TIMEOUT").value_or(30);
  if (2 * save <= std::chrono::seconds(grace)) return;
  TORCH_WARN_ONCE("A checkpoint took ", std::ceil(save.count()),
                  " s to write, and torchrun kills its ranks ", grace,
                  " s after SIGTERM. A run that is stopped may then have to go back to the "
                  "checkpoint before. Set save_every to what you can afford to repeat, or raise "
                  "TORCH_ELASTIC_SHUTDOWN_TIMEOUT if your torchrun has --shutdown-timeout.");
}

}  // namespace

RunDirectory::RunDirectory(Run& run, const FitOptions& options, Display& display)
    : run_(run), options_(options) {
  const checkpoint::RankGroup ranks = run.engine.strategy->group("the start of fit()");
  ranks.together([&] {
    if (!ranks.leads()) return;
    if (options.run_dir) claim(*options.run_dir);
    if (options.config.checkpoint_path) io::check_writable(*options.config.checkpoint_path);
  });
  if (options.run_dir) {
    checkpoint::check_can_save(checkpoint::gather(run.state.parts()));
    if (!run.is_ahead_of_run_dir) resume(*options.run_dir, display);
    const auto identity = data_identity();
    if (std::ranges::count(run.progress.data, identity) == 0) run.progress.data.push_back(identity);
  }
  run.is_ahead_of_run_dir = true;
  is_unsaved_ = !run.writes.wait();
}

void RunDirectory::claim(const Path& run_dir) {
  lock_.emplace(run_dir);
  const std::vector<Path> earlier = checkpoint::Series(run_dir).checkpoints();
  most_checkpoints_ = std::ssize(earlier);
  TORCH_CHECK_VALUE(options_.config.resume || earlier.empty() || !run_.id.empty(),
                    "resume=False, but ", io::quoted(run_dir),
                    " holds another run's checkpoints; remove it, or choose another run_dir");
  TORCH_CHECK_VALUE(!checkpoint::Manifest::is_in(run_dir), io::quoted(run_dir),
                    " has a manifest, so is a checkpoint and not a run's directory; pass it to "
                    "load(), and choose another run_dir");
  if (!run_.is_ahead_of_run_dir || earlier.empty()) return;
  // Its saves would be pruned in favour of later ones, and the next start would resume from those.
  const checkpoint::Place place = run_.progress.place;
  TORCH_CHECK_VALUE(checkpoint::Series::place_of(earlier.front()) <= place,
                    "this Trainer was loaded at update ", place.updates, ", but ",
                    io::quoted(earlier.front()),
                    " is later; leave out load() to resume from that, or choose another run_dir");
}

std::pair<std::string, std::string> RunDirectory::data_identity() const {
  const BatchesRef& loader = run_.task.train_loader;
  return {loader->signature(), io::to_hex(io::crc32c(loader->fingerprint()))};
}

/// A second fold or a second point of a sweep must not get the first one's weights and history.
void RunDirectory::check_is_this_job(const Path& run_dir, const State& saved,
                                     const std::vector<std::string>& changes) const {
  const State* own = saved.find("trainer");
  if (!own) return;
  Progress then;
  then.load_state_dict(*own);
  // A script's earlier calls are past their limit when it is run again, and not at it.
  const bool is_complete = (options_.epochs == then.epoch && saved["data"]["batch"].count() == 0 &&
                            !then.is_epoch_over) ||
                           options_.config.max_updates == then.place.updates ||
                           then.is_out_of_patience(options_.config);
  const auto identity = data_identity();
  const bool is_known = then.data.empty() || std::ranges::count(then.data, identity) > 0;
  // Data of another size has grown or is batched anew, which a run may go on with.
  const bool has_known_size = std::ranges::any_of(
      then.data, [&](const auto& loader) { return loader.first == identity.first; });
  TORCH_CHECK_VALUE(is_known || !(has_known_size || is_complete), io::quoted(run_dir),
                    " holds a run on other data than this train_loader's ", identity.first,
                    "; choose another run_dir, or seed whatever makes or splits the data, or call "
                    "load() on the directory first to go on with this data");
  TORCH_CHECK_VALUE(changes.empty() || !is_complete, io::quoted(run_dir),
                    " holds a complete run, so the change of ", c10::Join(", ", changes),
                    " would train nothing; choose another run_dir, or raise epochs or max_updates");
}

void RunDirectory::resume(const Path& run_dir, Display& display) {
  const auto on_disk = run_.engine.checkpointer.spill_reads();
  const checkpoint::RankGroup ranks = run_.engine.strategy->group("resuming");
  const checkpoint::FrozenWeights frozen = run_.engine.checkpointer.frozen_weights();
  std::optional<checkpoint::Loaded> loaded;
  ranks.together([&] {
    if (ranks.leads()) loaded = checkpoint::Series(run_dir).recover(frozen);
  });
  const std::string found = loaded ? loaded->directory.filename().string() : "";
  const std::string chosen = run_.engine.strategy->all_gather_object("resuming", found)[0].text();
  if (chosen.empty()) return;
  if (!loaded) loaded = checkpoint::Series(run_dir).load(chosen, frozen);
  const Changes changes = apply_changed_settings(loaded->parts, run_.state.given_settings());
  int64_t replaced = 0;
  ranks.together([&] {
    if (!ranks.leads()) return;
    check_is_this_job(run_dir, loaded->parts, changes.descriptions);
    replaced = check_base(run_.engine, run_.state.given_settings(), loaded->parts, run_dir);
  });
  run_.state.restore(loaded->parts, loaded->directory);
  run_.is_ahead_of_run_dir = true;
  run_.writes.set_has_best(true);
  if (changes.touch_scheduler && !run_.is_averaging()) {
    run_.engine.context.attachments.scheduler->refresh_learning_rates();
  }
  display.say(c10::str("Resuming from ", loaded->directory.string(),
                       changes.descriptions.empty() ? "" : " with ",
                       c10::Join(", ", changes.descriptions)));
  if (replaced > 0) {
    display.say(c10::str("The script has other values for ", replaced,
                         " frozen weights; the checkpoint's are used"));
  }
}

void RunDirectory::save() {
  if (!options_.run_dir || !std::exchange(is_unsaved_, false)) return;
  const profile::Lap lap = run_.engine.context.time(profile::Phase::save);
  const bool is_best = run_.best.is_to_be_saved();
  // Pruning lists the checkpoints, of which a run that keeps them all has ever more.
  std::optional<int64_t> keep_last = options_.config.keep_last;
  if (++most_checkpoints_ <= keep_last && !run_.writes.has_lost_checkpoint()) keep_last.reset();
  const auto write = [run_dir = *options_.run_dir, place = run_.progress.place, keep_last,
                      began =
                          std::chrono::steady_clock::now()](const checkpoint::Snapshot& snapshot) {
    // The log up to a checkpoint must be on the disk before that is.
    snapshot.ranks().together([&] {
      if (!snapshot.ranks().leads()) return;
      io::make_directories(run_dir);
      io::File(run_dir / logging::kLogName, io::File::Mode::append).sync();
    });
    checkpoint::Series(run_dir).add(snapshot, place, keep_last);
    if (snapshot.ranks().leads())
      warn_if_too_slow_for_torchrun(std::chrono::steady_clock::now() - began);
  };
  run_.writes.add({.what = c10::str("the checkpoint of update ", run_.progress.place.updates),
                   .done = run_.engine.checkpointer.save_async(run_.state.parts(), is_best, write),
                   .is_checkpoint = true,
                   .is_best = is_best});
}

}  // namespace stoker::trainer
