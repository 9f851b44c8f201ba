#include "stoker/optim/rule_state.h"

namespace stoker::optim {

State state_of(const ParamState& slot) {
  State::Dict entries;
  if (slot.counts_steps() && slot.steps > 0) entries.emplace_back("step", slot.steps);
  const rules::StateNames names = slot.state_names();
  for (size_t i = 0; i < names.size(); ++i) {
    if (names[i] && slot.state[i].defined()) entries.emplace_back(names[i], slot.state[i]);
  }
  return entries.empty() ? State() : State(std::move(entries));
}

void load_slot(ParamState& slot, const State& state) {
  NamedTensors tensors;
  for (const auto& [name, entry] : state.dict()) {
    if (name == "step") {
      slot.steps = entry.count();
    } else if (!entry.is_none()) {
      tensors.emplace_back(name, entry.tensor());
    }
  }
  slot.load_state(tensors);
  if (!tensors.empty()) slot.prepare_state();
}

Algorithm with_saved_options(const Algorithm& algorithm, const State& group) {
  OptionValues values = options_of(algorithm);
  for (auto& [name, value] : values) {
    if (const State* saved = group.find(name)) value = saved->option();
  }
  return with_options(algorithm, values);
}

}  // namespace stoker::optim
