#include "stoker/trainer/metrics_logger.h"

#include <cmath>

#include "stoker/core/random.h"

namespace stoker::trainer {
namespace {

double seconds(auto duration) { return std::chrono::duration<double>(duration).count(); }

}  // namespace

void MetricsLogger::open(const std::optional<Path>& run_dir) {
  const checkpoint::RankGroup ranks = run_.engine.strategy->group("opening the log");
  run_and_restore(run_.engine.context.generators(), [&] {
    ranks.together([&] {
      if (!ranks.leads()) return;
      if (run_dir || run_.id.empty()) run_.id = logging::run_id(run_dir);
      log_book_ = std::make_unique<logging::LogBook>(RunInfo{run_.id, run_dir}, run_.updates(),
                                                     run_.loggers, run_.log_reader);
    });
  });
}

bool MetricsLogger::add_step(const Tree* step, double count) {
  const engine::Engine& engine = run_.engine;
  if (engine.strategy->world_size() ==
      1) {  // Then the values need not be read yet, which would wait.
    run_.progress.of_window.add(*step, count);
    samples_since_log_ += count;
    return run_.engine.cursor.is_exhausted();
  }
  if (step) unshared_.add(*step, count);
  const bool is_over = !step || run_.engine.cursor.is_exhausted();
  // Reading them waits for a GPU, so it is done once a window.
  const bool reads = engine.context.device.is_cpu() || is_over || !engine.accumulator.is_open();
  return all_gather(reads, count, is_over);
}

void MetricsLogger::share_rest() {
  if (run_.engine.strategy->world_size() > 1) all_gather(/*reads=*/true, 0, /*is_over=*/true);
}

bool MetricsLogger::all_gather(bool reads, double count, bool is_over) {
  distributed::Strategy& strategy = *run_.engine.strategy;
  const double copies =
      static_cast<double>(strategy.world_size()) / static_cast<double>(strategy.data_ranks());
  const Means own = reads ? std::exchange(unshared_, {}) : Means();
  const State mine = State::List{own.state_dict(), count, is_over};
  for (const State& theirs : strategy.all_gather_object("the end of a batch", mine)) {
    run_.progress.of_window.add_sums(theirs.list()[0]);
    samples_since_log_ += theirs.list()[1].number() / copies;
    is_over = is_over && theirs.list()[2].flag();
  }
  return is_over;
}

void MetricsLogger::book_windows() {
  const int64_t attempts = run_.engine.tracker.attempts();
  Progress& progress = run_.progress;
  if (!run_.engine.accumulator.is_open()) {
    const bool has_attempt = std::exchange(attempts_booked_, attempts) < attempts;
    if (!progress.of_window.is_empty()) progress.close_window(has_attempt ? attempts : 0);
  }
  progress.book_windows(run_.engine.tracker);
}

void MetricsLogger::log_update() {
  const auto now = std::chrono::steady_clock::now();
  run_.log_entries.add(std::exchange(run_.progress.since_log, {}).values(), LogEntries::kStep);
  log_own({{"lr", run_.learning_rate()},
           {"grad_norm", run_.engine.tracker.counts().grad_norm.value_or(NAN)},
           {"samples_per_second",
            std::exchange(samples_since_log_, 0) / seconds(now - std::exchange(logged_at_, now))}});
}

void MetricsLogger::log_own(Metrics values) {
  const int64_t skipped = run_.engine.tracker.counts().skipped;
  if (skipped > 0) values.emplace_back("skipped", skipped);
  run_.log_entries.add(values, LogEntries::kStoker);
}

void MetricsLogger::write(Metrics values) {
  if (!log_book_ || values.empty()) return;
  const double time = seconds(std::chrono::system_clock::now().time_since_epoch());
  log_book_->write({run_.updates(), run_.current_epoch(), time, std::move(values)});
}

}  // namespace stoker::trainer
