#include "stoker/trainer/progress.h"

#include <cmath>

namespace stoker::trainer {
namespace {

State state_of(checkpoint::Place place) {
  return State::Dict{{"updates", place.updates}, {"batches", place.batches}};
}

checkpoint::Place place_in(const State& state) {
  return {state["updates"].count(), state["batches"].count()};
}

}  // namespace

void Progress::record(History& history, int64_t epoch, const Metrics& values) {
  for (const auto& [name, value] : values) {
    history[name].resize(epoch + 1, NAN);
    history[name].back() = value;
  }
  for (auto& [name, list] : history) {
    if (!list.empty()) list.resize(epoch + 1, NAN);
  }
}

void Progress::book_windows(const engine::UpdateTracker& tracker) {
  for (; !closed.empty(); closed.pop_front()) {
    const auto& [attempt, means] = closed.front();
    if (tracker.is_pending() && attempt == tracker.attempts()) return;
    if (attempt > 0 && tracker.was_skipped(attempt)) continue;
    for (Means* sum : {&of_epoch, &since_check, &since_log}) sum->add(means);
  }
}

Metrics Progress::epoch_summary(double learning_rate) const {
  const Metrics training = of_epoch.values();
  const double* loss = find_metric(training, "loss");
  Metrics summary{{"train_loss", loss ? *loss : NAN}};
  merge_metrics(summary, validation);
  summary.emplace_back("lr", learning_rate);
  return summary;
}

State Progress::state_dict() const {
  State::List loaders;
  for (const auto& [signature, checksum] : data) {
    loaders.emplace_back(State::Dict{{"signature", signature}, {"checksum", checksum}});
  }
  State::Dict lists;
  for (const auto& [name, list] : history) lists.emplace_back(name, State::of(list));
  State best_state;
  if (best) {
    best_state = State::Dict{
        {"value", best->value}, {"epoch", best->epoch}, {"place", state_of(best->place)}};
  }
  return State::Dict{{"epoch", epoch},
                     {"is_epoch_over", is_epoch_over},
                     {"place", state_of(place)},
                     {"settled_update", settled_update},
                     {"checked", state_of(checked)},
                     {"was_check_counted", was_check_counted},
                     {"of_window", of_window.state_dict()},
                     {"of_epoch", of_epoch.state_dict()},
                     {"since_check", since_check.state_dict()},
                     {"since_log", since_log.state_dict()},
                     {"validation", State::Dict(validation.begin(), validation.end())},
                     {"history", std::move(lists)},
                     {"goal", goal},
                     {"best", std::move(best_state)},
                     {"checks_since_best", checks_since_best},
                     {"data", std::move(loaders)}};
}

void Progress::load_state_dict(const State& state) {
  Progress loaded{.epoch = state["epoch"].count(),
                  .is_epoch_over = state["is_epoch_over"].flag(),
                  .place = place_in(state["place"]),
                  .settled_update = state["settled_update"].count(),
                  .checked = place_in(state["checked"]),
                  .was_check_counted = state["was_check_counted"].flag(),
                  .goal = state["goal"].text(),
                  .checks_since_best = state["checks_since_best"].count()};
  if (const State* means = state.find("of_window")) loaded.of_window.load_state_dict(*means);
  if (const State* loaders = state.find("data")) {
    for (const State& each : loaders->list()) {
      loaded.data.emplace_back(each["signature"].text(), each["checksum"].text());
    }
  }
  loaded.of_epoch.load_state_dict(state["of_epoch"]);
  loaded.since_check.load_state_dict(state["since_check"]);
  loaded.since_log.load_state_dict(state["since_log"]);
  for (const auto& [name, value] : state["validation"].dict()) {
    loaded.validation.emplace_back(name, value.number());
  }
  for (const auto& [name, list] : state["history"].dict()) loaded.history[name] = list.numbers();
  if (const State& saved = state["best"]; !saved.is_none()) {
    loaded.best = Best{saved["value"].number(), saved["epoch"].count(), place_in(saved["place"])};
  }
  *this = std::move(loaded);
}

}  // namespace stoker::trainer
