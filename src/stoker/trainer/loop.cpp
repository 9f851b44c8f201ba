#include "stoker/trainer/loop.h"

#include <unistd.h>

#include <cmath>

#include "stoker/core/errors.h"
#include "stoker/core/random.h"
#include "stoker/core/text.h"

namespace stoker::trainer {
namespace {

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

Loop::Loop(Run& run, FitOptions options)
    : run_(run),
      progress_(run.progress),
      options_(std::move(options)),
      stop_(run, options_),
      display_(run, options_),
      directory_(run, options_, display_),
      logger_(run),
      batches_(run, options_, logger_, display_) {
  run.best.set_goal(options_.mode + " " + options_.monitor);
  run.engine.updater.hold_scheduler(run.is_averaging());
}

void Loop::train() {
  if (!start()) return;
  do_what_is_due();
  stop_.poll();
  const bool has_work = !stop_.should_stop();
  while (!stop_.should_stop()) {
    with_whole_state([&] { stop_.throw_if_signalled(); });
    write_what_is_due();
    directory_.note_change();
    batches_.train_next();
    do_what_is_due();
    stop_.poll();
  }
  finish(has_work);
}

/// What is due shows in the Progress, so a resumed run does whatever the stopped one had left.
void Loop::do_what_is_due() {
  if (batches_.can_run_ahead()) return;
  batches_.synchronize();
  const TrainerConfig& config = options_.config;
  const int64_t updates = run_.updates();
  if (progress_.is_due(config.val_every, updates)) check_monitored();
  if (progress_.is_due(config.log_every, updates)) logger_.log_update();
  if (progress_.is_due(config.save_every, updates)) is_save_due_ = true;
  progress_.settled_update = updates;
  if (progress_.is_epoch_over) end_epoch();
}

/// Writes what has come due, in an order that a kill may cut anywhere: once a checkpoint exists, so
/// does all that came before it.
void Loop::write_what_is_due() {
  run_.writes.report_failures();
  if (std::exchange(has_new_best_, false)) run_.callbacks.notify(&AddOn::on_best);
  run_.best.release_if_saved();
  Metrics values = run_.log_entries.take();
  if (is_save_due_ || !values.empty()) directory_.renew_lock();
  if (is_save_due_) logger_.restore();
  logger_.write(std::move(values));
  if (!std::exchange(is_save_due_, false)) return;
  batches_.synchronize();
  directory_.save();
}

/// Returns false if the run is past its limit.
bool Loop::start() {
  const auto notify = [&] { run_.callbacks.notify(&AddOn::on_fit_start); };
  run_.evaluator.weights().start_training();
  // What the hooks draw, the run that is being resumed has drawn already.
  const bool is_new = progress_.place == checkpoint::Place();
  is_new ? notify() : run_and_restore(run_.engine.context.generators(), notify);
  batches_.synchronize();
  if (stop_.is_past_limit()) {
    display_.say("The run is past its limit, at " + display_.place() + ".");
    return false;
  }
  if (run_.has_fitted && run_.best.has_stopped_early()) {
    TORCH_WARN(
        "This run has stopped early, so it trains no more; raise options.early_stopping_patience.");
  }
  return true;
}

/// Validates, and looks at the monitored value. The last check of a run that ends between two
/// others may find a new best. Otherwise it leaves no trace, so that the run can be made longer.
void Loop::check_monitored(bool is_last) {
  if (progress_.checked == progress_.place && progress_.was_check_counted) return;
  Metrics validation;
  double value = NAN;
  with_whole_state([&] {
    Metrics values = progress_.since_check.values("train_");
    const bool has_no_samples = values.empty() && options_.monitor.starts_with("train_");
    if (run_.task.val_loader) validation = run_.evaluator.validate(run_.task.val_loader);
    merge_metrics(values, validation);
    if (!has_no_samples) value = monitored(values, options_.monitor);
  });

  directory_.note_change();
  progress_.checked = progress_.place;
  progress_.was_check_counted = !is_last;
  progress_.validation = validation;
  run_.log_entries.add(validation, LogEntries::kStep);
  const double sign = options_.mode == "min" ? 1 : -1;
  if (std::isfinite(value) &&
      (!progress_.best || sign * (progress_.best->value - value) > options_.config.min_delta)) {
    has_new_best_ = is_save_due_ = true;
    run_.best.set_best(value, run_.current_epoch(), options_.config.checkpoint_path);
  } else if (!is_last) {
    ++progress_.checks_since_best;
  }
  if (!is_last) {
    progress_.since_check = {};
    run_.engine.updater.step_scheduler_on(value);
  }
  if (validation.empty()) return;
  if (options_.config.val_every || is_last) display_.say(validation);
  with_whole_state([&] { run_.callbacks.notify(&AddOn::on_validation, validation); });
}

void Loop::end_epoch() {
  const double learning_rate = run_.learning_rate();  // Before a plateau scheduler changes it.
  if (!options_.config.val_every) check_monitored();
  Metrics summary = run_.epoch_summary();
  merge_metrics(summary, {{"lr", learning_rate}});
  Progress::record(progress_.history, progress_.epoch, summary);
  logger_.log_epoch_loss();
  display_.say(summary);

  run_.engine.updater.end_epoch();
  if (SWA* swa = run_.task.swa) {
    swa->update(progress_.epoch);
    run_.engine.updater.hold_scheduler(run_.is_averaging());
  }
  ++progress_.epoch;
  progress_.is_epoch_over = false;
  progress_.of_epoch = {};
  directory_.note_change();
  if (!options_.config.save_every) is_save_due_ = true;
  with_whole_state([&] { run_.callbacks.notify(&AddOn::on_epoch_end, summary); });
}

void Loop::finish(bool has_trained) {
  batches_.synchronize();
  const bool is_mid_epoch = run_.engine.cursor.position().batch > 0;
  if (progress_.checked != progress_.place) {
    check_monitored(/*is_last=*/true);
    if (!is_mid_epoch && progress_.epoch > 0) {
      Progress::record(progress_.history, progress_.epoch - 1, progress_.validation);
    }
  }
  if (is_mid_epoch) logger_.log_epoch_loss();
  is_save_due_ = true;
  write_what_is_due();

  if (run_.best.has_stopped_early()) {
    display_.say(c10::str("Stopped early: ", options_.monitor, " has not improved in ",
                          progress_.checks_since_best, " checks."));
  } else if (!has_trained) {
    display_.say("The run is complete at " + display_.place() +
                 ". To go on, raise epochs or max_updates.");
  }
  run_.evaluator.weights().stop_training();
  if (run_.is_averaging()) {
    run_.evaluator.finalize(*run_.task.swa, run_.task.train_loader);
    run_.is_ahead_of_run_dir = false;  // A longer run goes on from the last weights, not the mean.
  } else if (run_.task.swa) {
    TORCH_WARN("SWA averaged nothing, since the run ended before swa_start_epoch.");
  }
  run_.callbacks.notify(&AddOn::on_fit_end);
  write_what_is_due();
  run_.writes.finish();
}

void Loop::run() {
  stop_.catch_signals();
  logger_.open(options_.run_dir);
  const pid_t process = getpid();
  try {
    train();
  } catch (...) {
    if (getpid() != process) throw;  // A child that a hook forked is leaving.
    const RunStatus status = status_after_exception(run_.engine.context.host());
    try {
      if (is_whole_ && stop_.are_all_stopping()) {
        is_save_due_ = true;
        write_what_is_due();
        if (run_.writes.wait() && options_.run_dir) {
          display_.say("Saved at " + display_.place() + ". Run again to go on.");
        }
      }
      close(status);
    } catch (const std::exception& error) {
      TORCH_WARN("While the run was stopping: ", message_of(error));
    }
    throw;
  }
  close(RunStatus::finished);
  StopSignals::throw_if_noted();
}

void Loop::with_whole_state(c10::function_ref<void()> work) {
  is_whole_ = true;
  work();
  is_whole_ = false;
}

void Loop::close(RunStatus status) {
  display_.clear();
  for (const BatchesRef& loader : {run_.task.train_loader, run_.task.val_loader}) {
    if (loader) loader->release_workers();
  }
  run_.writes.wait();
  logger_.close(status);
}

}  // namespace stoker::trainer
