#include "stoker/optim/optimizer.h"

#include <algorithm>

namespace stoker {

std::variant<std::vector<optim::ParamState>, optim::NotAdopted> Optimizer::param_states() const {
  return optim::NotAdopted{"it has no fused form"};
}

void Optimizer::store(std::span<const optim::ParamState> /*params*/) {}

namespace optim {
namespace {

void collect(const State& state, std::vector<at::Tensor>& found) {
  if (const auto* tensor = state.as<at::Tensor>()) {
    found.push_back(*tensor);
  } else if (const auto* list = state.as<State::List>()) {
    for (const State& entry : *list) collect(entry, found);
  } else if (const auto* dict = state.as<State::Dict>()) {
    for (const auto& entry : *dict) collect(entry.second, found);
  }
}

}  // namespace

bool names_normalising_rule(std::string_view name) {
  return std::ranges::any_of(
      std::array{"Adam", "RMSprop", "RMSProp", "Adafactor", "Lion", "Muon"},
      [&](const char* rule) { return name.find(rule) != std::string_view::npos; });
}

std::vector<at::Tensor> state_tensors(const Optimizer& optimizer) {
  std::vector<at::Tensor> found;
  const State state = optimizer.state_dict();
  collect(state["state"], found);
  if (const State* opaque = state.find("opaque")) collect(*opaque, found);
  return found;
}

}  // namespace optim
}  // namespace stoker
