#include "stoker/trainer/batch_runner.h"

namespace stoker::trainer {

void BatchRunner::train_next() {
  // A model that is in training mode keeps any layers that were set to evaluate.
  if (!engine_.context.model->is_training()) engine_.context.model->switch_mode(true);
  run_.evaluator.weights().start_training();
  run_.evaluator.weights().set_final(false);
  if (!window_start_ || !window_start_->is_update_outstanding() || !engine_.accumulator.is_open()) {
    window_start_.emplace(engine_, run_.progress);
  }
  if (engine_.cursor.position().batch == 0) attempts_before_epoch_ = engine_.tracker.attempts();

  std::optional<Tree> batch;
  rolling_back_on_error([&] { batch = engine_.epochs.next(); });
  const bool has_any = engine_.strategy->all_reduce_max("the start of a batch", batch ? 1 : 0) > 0;
  if (!has_any) logger_.share_rest();
  if (!has_any || train_on(batch)) finish_epoch();
}

bool BatchRunner::train_on(const std::optional<Tree>& batch) {
  std::optional<Tree> step;
  double count = 0;
  if (batch) {
    step = step_on(*batch);
    const Tree* given = step->find("count");
    count = given ? engine::count_from(*given) : engine_.accumulator.last_count();
  } else {
    engine_.epochs.join();
  }
  const bool is_over = logger_.add_step(step ? &*step : nullptr, count);
  ++run_.progress.place.batches;
  if (is_over) rolling_back_on_error([&] { engine_.updater.flush(); });
  logger_.book_windows();
  if (!can_run_ahead()) synchronize();
  if (step) {
    run_.callbacks.logging(*step);
    display_.advance(*step, count * static_cast<double>(engine_.strategy->data_ranks()));
  }
  return is_over;
}

Tree BatchRunner::step_on(const Tree& batch) {
  // Ctrl-C waits for an update to be whole, and the batch is then done but for its loss.
  const auto count_loss = [&] {
    if (engine_.last_output.tensors().empty()) return;
    run_.progress.of_window.add(as_step(engine_.last_output), engine_.accumulator.last_count());
  };
  Tree step;
  rolling_back_on_error([&] { step = run_.callbacks.run_batch(batch); }, count_loss);
  TORCH_CHECK_TYPE(step.find("loss"), "run_batch must return a dict with 'loss', but gave ",
                   step.describe());
  return step;
}

void BatchRunner::finish_epoch() {
  const int64_t batches = engine_.cursor.position().batch;
  TORCH_CHECK_VALUE(
      batches > 0, "the train_loader gave no batches in epoch ", run_.progress.epoch + 1,
      "; it is empty, or an iterator that is used up, or smaller than a batch with drop_last");
  rolling_back_on_error([&] { engine_.updater.flush(); });
  TORCH_CHECK(options_.epochs || engine_.tracker.attempts() != attempts_before_epoch_,
              "a whole epoch made no update, so max_updates would never be reached; an override of "
              "run_batch must call the Trainer's own");
  display_.set_epoch_size(batches);
  engine_.epochs.finish();
  run_.progress.is_epoch_over = true;
  synchronize();
}

void BatchRunner::rolling_back_on_error(c10::function_ref<void()> work,
                                        const std::function<void()>& if_made) try {
  work();
} catch (...) {
  if (window_start_ && window_start_->is_update_outstanding()) {
    window_start_->go_back();
  } else {
    if (if_made) if_made();
    logger_.book_windows();
  }
  throw;
}

void BatchRunner::synchronize() {
  if (run_.updates() != run_.progress.place.updates) run_.progress.place = {run_.updates()};
  logger_.book_windows();
}

bool BatchRunner::can_run_ahead() const {
  const TrainerConfig& config = options_.config;
  const auto may_be_due = [&](std::optional<int64_t> every) {
    return run_.progress.is_due(every, engine_.tracker.updates_at_most());
  };
  return engine_.tracker.is_pending() && !may_be_due(config.val_every) &&
         !may_be_due(config.log_every) && !may_be_due(config.save_every);
}

}  // namespace stoker::trainer
