#include "stoker/trainer/loop.h"

#include <unistd.h>

#include <cmath>

#include "stoker/core/errors.h"
#include "stoker/core/random.h"
#include "stoker/engine/update_tracker.h"
#include "stoker/io/state_file.h"
#include "stoker/profile/stopwatch.h"

namespace stoker::trainer {
namespace {

double seconds(auto duration) { return std::chrono::duration<double>(duration).count(); }

double monitored(const Metrics& values, const std::string& monitor) {
  if (const double* value = find_metric(values, monitor)) return *value;
  std::vector<std::string_view> names;
  for (const auto& value : values) names.push_back(value.first);
  refuse_name("value to monitor", monitor, names);
}

/// For the one that is being handled.
RunStatus status_after_exception(Host& host) {
  try {
    throw;
  } catch (const Stopped&) {
    return RunStatus::killed;
  } catch (const std::exception& error) {
    return host.is_interrupt(error) ? RunStatus::killed : RunStatus::failed;
  } catch (...) {
    return RunStatus::failed;
  }
}

}  // namespace

void Loop::run() {
  if (run_dir_) signals_.emplace();
  run_and_restore(trainer_.global_generators(), [&] {
    accelerator_.ranks("opening the log").together([&] {
      if (!accelerator_.is_main_process()) return;
      log_book_ = std::make_unique<logging::LogBook>(RunInfo{trainer_.run_id_, run_dir_},
                                                     accelerator_.updates(), trainer_.loggers_);
    });
  });
  const pid_t process = getpid();
  try {
    train();
  } catch (...) {
    if (getpid() != process)
      throw;  // A child that a hook forked is leaving; the run is not its own.
    const RunStatus status = status_after_exception(*accelerator_.attachments().host);
    try {
      // One rank cannot save alone.
      if (is_whole_ && (accelerator_.world_size() == 1 || agreed_signal_ != 0)) {
        wants_save_ = true;
        commit();
        if (trainer_.saver_.wait() && run_dir_)
          say("Saved at " + place_text() + ". Run again to go on.");
      }
      let_go(status);
    } catch (const std::exception& error) {
      TORCH_WARN("While the run was stopping: ", message_of(error));
    }
    throw;
  }
  let_go(RunStatus::finished);
  StopSignals::throw_if_noted();
}

void Loop::train() {
  const auto start = [&] {
    for (const auto& add_on : trainer_.add_ons_) add_on->on_fit_start(trainer_);
  };
  trainer_.evaluated_.start_training();
  // What the hooks draw, the run that is being resumed has drawn already.
  progress_.place == checkpoint::Place() ? start()
                                         : run_and_restore(trainer_.global_generators(), start);
  note_updates();
  if (is_beyond_limit()) return say("The run is past its limit, at " + place_text() + ".");
  if (trainer_.has_run_ && trainer_.has_stopped_early()) {
    TORCH_WARN(
        "This run has stopped early, so it trains no more; raise options.early_stopping_patience.");
  }
  do_what_is_due();
  decide_together();
  const bool had_work = !is_finished();
  while (!is_finished()) {
    stop_if_signalled();
    commit();
    train_batch();
    do_what_is_due();
    decide_together();
  }
  close_run();
  if (trainer_.has_stopped_early()) {
    say(c10::str("Stopped early: ", monitor_, " has not improved in ", progress_.checks_since_best,
                 " checks."));
  } else if (!had_work) {
    say("The run is complete at " + place_text() + ". To go on, raise epochs or max_updates.");
  }
  trainer_.evaluated_.stop_training();
  finalize_swa();
  for (const auto& add_on : trainer_.add_ons_) add_on->on_fit_end(trainer_);
  commit();
  trainer_.saver_.finish();
}

bool Loop::is_finished() const {
  return is_stopping_ || trainer_.has_stopped_early() || (epochs_ && progress_.epoch >= *epochs_) ||
         (config_.max_updates && accelerator_.tracker().updates_at_most() >= *config_.max_updates &&
          accelerator_.updates() >= *config_.max_updates);
}

/// As the earlier calls of a script are, when it is run again.
bool Loop::is_beyond_limit() const {
  return (epochs_ && current_epoch() > *epochs_) ||
         (config_.max_updates && accelerator_.updates() > *config_.max_updates);
}

void Loop::train_batch() {
  // A model that is in training mode keeps any layers that were set to evaluate.
  if (!accelerator_.model().is_training()) accelerator_.model().switch_mode(true);
  trainer_.evaluated_.start_training();
  trainer_.evaluated_.set_final(false);
  if (!window_start_ || !window_start_->is_ahead() || !accelerator_.has_open_window()) {
    window_start_.emplace(accelerator_, progress_);
  }
  data::Cursor& cursor = accelerator_.cursor();
  if (cursor.position().batch == 0) attempts_before_epoch_ = accelerator_.tracker().attempts();
  is_unsaved_ = true;
  std::optional<Tree> batch;
  going_back_on_error([&] { batch = accelerator_.next_of(cursor); });
  if (accelerator_.barrier("the start of a batch", batch ? 1 : 0) > 0 && !train_on(batch)) return;
  TORCH_CHECK_VALUE(
      cursor.position().batch > 0, "the train_loader gave no batches in epoch ",
      progress_.epoch + 1,
      "; it is empty, or an iterator that is used up, or smaller than a batch with drop_last");
  going_back_on_error([&] { accelerator_.flush(); });
  TORCH_CHECK(epochs_ || accelerator_.tracker().attempts() != attempts_before_epoch_,
              "a whole epoch made no update, so max_updates would never be reached; an override of "
              "run_batch must call the Trainer's own");
  last_epoch_size_ = cursor.position().batch;
  cursor.finish_epoch();
  progress_.is_epoch_over = true;
  note_updates();
}

bool Loop::train_on(const std::optional<Tree>& batch) {
  std::optional<Tree> step;
  double count = 0;
  if (batch) {
    step = step_on(*batch);
    const Tree* given = step->find("count");
    count = given ? count_from(*given) : accelerator_.last_count();
  } else {
    accelerator_.cursor().skip_round();
    accelerator_.sit_out();
  }
  const bool is_over = add_to_means(step ? &*step : nullptr, count);
  ++progress_.place.batches;
  if (is_over) going_back_on_error([&] { accelerator_.flush(); });
  book_windows();
  if (!can_run_ahead()) note_updates();
  if (step) {
    trainer_.logging(*step);
    for (const auto& add_on : trainer_.add_ons_) add_on->logging(trainer_, *step);
    show_progress(*step, count * static_cast<double>(accelerator_.data_ranks()));
  }
  return is_over;
}

Tree Loop::step_on(const Tree& batch) {
  // Ctrl-C waits for an update to be whole, and the batch is then done but for its loss.
  const auto count_loss = [&] {
    const Tree& output = accelerator_.last_output();
    if (output.tensors().empty()) return;
    progress_.of_window.add(as_step(output), accelerator_.last_count());
  };
  Tree step;
  going_back_on_error([&] { step = run_batch_within(trainer_.add_ons_.size(), batch); },
                      count_loss);
  TORCH_CHECK_TYPE(step.find("loss"), "run_batch must return a dict with 'loss', but gave ",
                   step.describe());
  return step;
}

void Loop::going_back_on_error(c10::function_ref<void()> work,
                               const std::function<void()>& on_update) {
  try {
    work();
  } catch (...) {
    if (window_start_ && window_start_->is_ahead()) {
      window_start_->go_back();
      throw;
    }
    if (on_update) on_update();
    book_windows();
    throw;
  }
}

void Loop::book_windows() {
  const UpdateTracker& tracker = accelerator_.tracker();
  if (!accelerator_.has_open_window()) {
    const bool has_attempt =
        std::exchange(attempts_booked_, tracker.attempts()) < tracker.attempts();
    if (!progress_.of_window.is_empty())
      progress_.close_window(has_attempt ? tracker.attempts() : 0);
  }
  progress_.book_windows(tracker);
}

Tree Loop::run_batch_within(size_t add_ons, const Tree& batch) {
  if (add_ons == 0) return trainer_.run_batch(batch);
  return trainer_.add_ons_[add_ons - 1]->run_batch(
      trainer_, batch, [&](const Tree& passed) { return run_batch_within(add_ons - 1, passed); });
}

void Loop::note_updates() {
  if (accelerator_.updates() != progress_.place.updates) progress_.place = {accelerator_.updates()};
  book_windows();
}

bool Loop::is_due(std::optional<int64_t> every, int64_t updates) const {
  return every && updates / *every > progress_.settled_update / *every;
}

bool Loop::can_run_ahead() const {
  const UpdateTracker& tracker = accelerator_.tracker();
  const auto may_be_due = [&](std::optional<int64_t> every) {
    return is_due(every, tracker.updates_at_most());
  };
  return tracker.is_pending() && !may_be_due(config_.val_every) && !may_be_due(config_.log_every) &&
         !may_be_due(config_.save_every);
}

void Loop::log_own(Metrics values) {
  if (accelerator_.skipped() > 0) values.emplace_back("skipped", accelerator_.skipped());
  trainer_.log_entries_.add(values, LogEntries::kStoker);
}

void Loop::do_what_is_due() {
  if (can_run_ahead()) return;
  note_updates();
  const int64_t updates = accelerator_.updates();
  if (is_due(config_.val_every, updates)) check();
  if (is_due(config_.log_every, updates)) {
    const auto now = std::chrono::steady_clock::now();
    trainer_.log_entries_.add(std::exchange(progress_.since_log, {}).values(), LogEntries::kStep);
    log_own({{"lr", accelerator_.optimizer().learning_rates().front()},
             {"grad_norm", accelerator_.grad_norm().value_or(NAN)},
             {"samples_per_second", std::exchange(samples_since_log_, 0) /
                                        seconds(now - std::exchange(logged_at_, now))}});
  }
  if (is_due(config_.save_every, updates)) wants_save_ = true;
  progress_.settled_update = updates;
  if (progress_.is_epoch_over) end_epoch();
}

/// The last check of a run that ends between two others may find a new best. Otherwise it leaves no
/// trace, so that the run can be made longer.
void Loop::check(bool is_last) {
  if (progress_.checked == progress_.place && progress_.was_check_counted) return;
  is_whole_ = true;
  Metrics values = progress_.since_check.values("train_");
  const Metrics validation =
      trainer_.task_.val_loader ? trainer_.validate(trainer_.task_.val_loader) : Metrics();
  merge_metrics(values, validation);
  const bool has_no_samples =
      progress_.since_check.values().empty() && monitor_.starts_with("train_");
  const double value = has_no_samples ? NAN : monitored(values, monitor_);
  is_whole_ = false;

  is_unsaved_ = true;
  progress_.checked = progress_.place;
  progress_.was_check_counted = !is_last;
  progress_.validation = validation;
  trainer_.log_entries_.add(validation, LogEntries::kStep);
  const double sign = mode_ == "min" ? 1 : -1;
  if (std::isfinite(value) &&
      (!progress_.best || sign * (progress_.best->value - value) > config_.min_delta)) {
    progress_.best = Best{value, current_epoch(), progress_.place};
    progress_.checks_since_best = 0;
    has_new_best_ = wants_save_ = true;
    keep_best();
  } else if (!is_last) {
    ++progress_.checks_since_best;
  }
  if (!is_last) {
    progress_.since_check = {};
    accelerator_.step_scheduler_on(value);
  }
  if (validation.empty()) return;
  if (config_.val_every || is_last)
    say(place_text() + "  " + logging::ProgressBar::text_of(validation));
  tell(&AddOn::on_validation, validation);
}

void Loop::end_epoch() {
  const double rate = accelerator_.optimizer().learning_rates().front();
  if (!config_.val_every) check();
  Metrics summary = trainer_.epoch_summary();
  merge_metrics(summary, {{"lr", rate}});  // Not what a plateau scheduler has just made of it.
  Progress::record(progress_.history, progress_.epoch, summary);
  log_own({summary.front()});
  say(place_text() + "  " + logging::ProgressBar::text_of(summary));

  accelerator_.end_epoch();
  if (SWA* swa = trainer_.task_.swa) {
    swa->update(progress_.epoch);
    accelerator_.hold_scheduler(swa->count() > 0);
  }
  ++progress_.epoch;
  progress_.is_epoch_over = false;
  progress_.of_epoch = {};
  is_unsaved_ = true;
  if (!config_.save_every) wants_save_ = true;
  tell(&AddOn::on_epoch_end, summary);
}

/// A fault in a hook must not cost the training that came before it.
void Loop::tell(void (AddOn::*event)(Trainer&, const Metrics&), const Metrics& metrics) {
  is_whole_ = true;
  for (const auto& add_on : trainer_.add_ons_) std::invoke(event, *add_on, trainer_, metrics);
  is_whole_ = false;
}

void Loop::close_run() {
  note_updates();
  const bool is_mid_epoch = accelerator_.cursor().position().batch > 0;
  if (progress_.checked != progress_.place) {
    check(/*is_last=*/true);
    if (!is_mid_epoch && progress_.epoch > 0) {
      Progress::record(progress_.history, progress_.epoch - 1, progress_.validation);
    }
  }
  if (is_mid_epoch) log_own({trainer_.epoch_summary().front()});
  wants_save_ = true;
  commit();
}

/// Writes what has come due, in an order that a kill may cut anywhere: once a checkpoint exists, so
/// does all that came before it.
void Loop::commit() {
  Saver& saver = trainer_.saver_;
  saver.report_failures();
  if (std::exchange(has_new_best_, false)) {
    for (const auto& add_on : trainer_.add_ons_) add_on->on_best(trainer_);
  }
  if (saver.has_best() && progress_.best && progress_.best->place != progress_.place) {
    trainer_.best_weights_.hold({});
  }
  Metrics values = trainer_.log_entries_.take();
  // The directory may have been replaced or removed since the last write.
  if (lock_ && (wants_save_ || !values.empty())) lock_->renew();
  if (log_book_ && wants_save_) log_book_->restore();
  if (log_book_ && !values.empty()) {
    log_book_->write({accelerator_.updates(), current_epoch(),
                      seconds(std::chrono::system_clock::now().time_since_epoch()),
                      std::move(values)});
  }
  if (std::exchange(wants_save_, false) && run_dir_ && std::exchange(is_unsaved_, false)) {
    const profile::Lap lap(accelerator_.stopwatch(), profile::Phase::save);
    auto& run_dir = *run_dir_;
    note_updates();
    const bool is_best = trainer_.is_best_to_be_saved();
    const auto on_disk = accelerator_.copies_within_budget();
    saver.save(trainer_.parts(), run_dir, progress_.place, is_best, config_.keep_last,
               accelerator_.writers());
  }
}

void Loop::keep_best() {
  const profile::Lap lap(accelerator_.stopwatch(), profile::Phase::save);
  trainer_.saver_.wait();  // So that copies do not pile up behind a slow disk.
  trainer_.saver_.set_has_best(false);
  trainer_.best_weights_.keep();
  if (!config_.checkpoint_path) return;
  const auto on_disk = accelerator_.copies_within_budget();
  const State weights =
      accelerator_.world_size() == 1 ? trainer_.best_weights_.held() : trainer_.validated_weights();
  if (!accelerator_.is_main_process()) return;
  trainer_.saver_.post("the best weights", [weights, path = *config_.checkpoint_path] {
    io::write_state_file(path, weights);
  });
}

void Loop::finalize_swa() {
  SWA* swa = trainer_.task_.swa;
  if (!swa) return;
  if (swa->count() == 0) {
    TORCH_WARN("SWA averaged nothing, since the run ended before swa_start_epoch.");
    return;
  }
  swa->finalize_with([&](c10::function_ref<void(const Tree&)> announce) {
    const auto measure = [&](const Tree& batch) {
      announce(batch);
      trainer_.accelerator_->evaluate_whole(
          batch, [&](const Tree& whole) { return trainer_.train_step(whole); });
    };
    trainer_.for_each_batch(trainer_.task_.train_loader, measure, /*training=*/true);
  });
  trainer_.evaluated_.set_final(true);
  trainer_.is_ahead_of_run_dir_ =
      false;  // A longer run goes on from the last weights, not the mean.
}

void Loop::let_go(RunStatus status) {
  if (bar_) bar_->clear();
  for (const BatchesRef& loader : {trainer_.task_.train_loader, trainer_.task_.val_loader}) {
    if (loader) loader->release_workers();
  }
  trainer_.saver_.wait();
  if (log_book_) log_book_->close(status);
}

}  // namespace stoker::trainer
