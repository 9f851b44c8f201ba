#include "stoker/trainer/progress.h"

#include <cmath>

#include "stoker/io/json_fields.h"

namespace stoker::trainer {
namespace {

State state_of(checkpoint::Place place) {
  return State::Dict{{"updates", place.updates}, {"batches", place.batches}};
}

checkpoint::Place place_in(const State& state) {
  return {state["updates"].count(), state["batches"].count()};
}

/// The end of a run may still add validation's values to its last epoch.
int64_t settled_epochs(const History& history, int64_t complete) {
  int64_t recorded = 0;
  for (const auto& [name, list] : history) {
    if (!list.empty())
      recorded = recorded == 0 ? std::ssize(list) : std::min(recorded, std::ssize(list));
  }
  return std::min(recorded, complete) - 1;
}

/// A row for each name that has values.
State history_block(const History& history, int64_t begin, int64_t end) {
  State::List names;
  std::string bytes;
  for (const auto& [name, list] : history) {
    if (list.empty()) continue;
    names.emplace_back(name);
    bytes.append(reinterpret_cast<const char*>(list.data() + begin),
                 (end - begin) * sizeof(double));
  }
  const at::Tensor values =
      checkpoint::sealed(std::move(bytes), {std::ssize(names), end - begin}, at::kDouble);
  return State::Dict{{"names", std::move(names)}, {"values", values}};
}

at::Tensor block_in(const State& state, at::ScalarType type, int64_t dimensions) {
  const at::Tensor& block = state.tensor();
  TORCH_CHECK_VALUE(block.layout() == at::kStrided && block.scalar_type() == type &&
                        block.dim() == dimensions && block.numel() > 0,
                    "expected a block of ", type, " in ", dimensions, " dimensions, but found ",
                    state.describe());
  return block.cpu().contiguous();
}

/// A name that came after a block was sealed has NaN there.
void load_history(History& history, const State& state) {
  size_t early = 0;
  const State* blocks = state.find("early_history");
  for (const State& block : blocks ? blocks->list() : State::List()) {
    const at::Tensor values = block_in(block["values"], at::kDouble, 2);
    const State::List& names = block["names"].list();
    TORCH_CHECK_VALUE(values.size(0) == std::ssize(names), "a block of the history has ",
                      values.size(0), " rows for ", names.size(), " names");
    const auto* row = values.const_data_ptr<double>();
    for (const State& name : names) {
      std::vector<double>& list = history[name.text()];
      list.resize(early, NAN);
      list.insert(list.end(), row, row + values.size(1));
      row += values.size(1);
    }
    early += values.size(1);
  }
  for (const auto& [name, late] : state["history"].dict()) {
    const std::vector<double> numbers = late.numbers();
    std::vector<double>& list = history[name];
    list.resize(numbers.empty() ? 0 : early, NAN);
    list.insert(list.end(), numbers.begin(), numbers.end());
  }
}

using Loaders = decltype(Progress::data);

/// The text of a JSON list, like the one that the later loaders have in the manifest.
State data_block(const Loaders& data, int64_t begin, int64_t end) {
  Json::Array loaders;
  for (const auto& [signature, checksum] : std::span(data).subspan(begin, end - begin)) {
    loaders.emplace_back(Json::Object{{"signature", signature}, {"checksum", checksum}});
  }
  const std::string text = Json(std::move(loaders)).dump();
  return checkpoint::sealed(text, {std::ssize(text)}, at::kByte);
}

Loaders loaders_in(const State& state) {
  Loaders data;
  const State* blocks = state.find("early_data");
  for (const State& block : blocks ? blocks->list() : State::List()) {
    const at::Tensor text = block_in(block, at::kByte, 1);
    const Json loaders = Json::parse(
        {static_cast<const char*>(text.const_data_ptr()), text.nbytes()}, Json::kAnyNumber);
    for (const Json& each : io::expect<Json::Array>(&loaders, "early_data")) {
      data.emplace_back(io::field<std::string>(each, "signature"),
                        io::field<std::string>(each, "checksum"));
    }
  }
  if (const State* loaders = state.find("data")) {
    for (const State& each : loaders->list()) {
      data.emplace_back(each["signature"].text(), each["checksum"].text());
    }
  }
  return data;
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
  const int64_t early_loaders = early_data.cover(
      std::ssize(data), [&](int64_t begin, int64_t end) { return data_block(data, begin, end); });
  State::List loaders;
  for (const auto& [signature, checksum] : std::span(data).subspan(early_loaders)) {
    loaders.emplace_back(State::Dict{{"signature", signature}, {"checksum", checksum}});
  }
  const int64_t early_epochs = early_history.cover(
      settled_epochs(history, epoch),
      [&](int64_t begin, int64_t end) { return history_block(history, begin, end); });
  State::Dict lists;
  for (const auto& [name, list] : history) {
    lists.emplace_back(name,
                       State::List(list.begin() + (list.empty() ? 0 : early_epochs), list.end()));
  }
  State best_state;
  if (best) {
    best_state = State::Dict{
        {"value", best->value}, {"epoch", best->epoch}, {"place", state_of(best->place)}};
  }
  State state = State::Dict{{"epoch", epoch},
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
  if (early_epochs > 0) state.set("early_history", early_history.blocks());
  if (early_loaders > 0) state.set("early_data", early_data.blocks());
  return state;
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
  loaded.data = loaders_in(state);
  loaded.of_epoch.load_state_dict(state["of_epoch"]);
  loaded.since_check.load_state_dict(state["since_check"]);
  loaded.since_log.load_state_dict(state["since_log"]);
  for (const auto& [name, value] : state["validation"].dict()) {
    loaded.validation.emplace_back(name, value.number());
  }
  load_history(loaded.history, state);
  if (const State& saved = state["best"]; !saved.is_none()) {
    loaded.best = Best{saved["value"].number(), saved["epoch"].count(), place_in(saved["place"])};
  }
  *this = std::move(loaded);
}

}  // namespace stoker::trainer
