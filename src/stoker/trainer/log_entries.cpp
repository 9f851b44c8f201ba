#include "stoker/trainer/log_entries.h"

namespace stoker::trainer {

void LogEntries::add(const Metrics& values, Source source) {
  merge_metrics(waiting_.at(source), values);
  for (const auto& value : values) {
    int64_t& owner = owners_.try_emplace(value.first, source).first->second;
    owner = std::min<int64_t>(owner, source);
  }
}

Metrics LogEntries::take() {
  Metrics record;
  for (const Source source : {kStep, kStoker, kHook}) {
    for (const auto& [name, value] : std::exchange(waiting_.at(source), {})) {
      merge_metrics(record, {{owners_[name] < source ? "stoker_" + name : name, value}});
    }
  }
  return record;
}

State LogEntries::state_dict() const { return State::Dict(owners_.begin(), owners_.end()); }

void LogEntries::load_state_dict(const State& state) {
  for (const auto& [name, owner] : state.dict()) owners_[name] = owner.count();
}

}  // namespace stoker::trainer
