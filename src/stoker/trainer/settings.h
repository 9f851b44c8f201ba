#pragma once

// Lets a script be changed between resumes. A checkpoint holds settings, such as the learning rate,
// as training left them. It also holds what the script gave for them, so that a change shows.

#include "stoker/engine/engine.h"

namespace stoker::trainer {

/// The optimizer's options, the scheduler's state, the EMA's decay, what is frozen or evaluates,
/// the base, and the config's options that decide the result, as they now are.
State settings_of(engine::Engine& engine);

struct Changes {
  std::vector<std::string> descriptions;  ///< "lr 0.001 -> 0.0003"
  bool touch_scheduler = false;
};

/// Writes into a checkpoint's `parts` whatever differs between `given` and the settings that were
/// given then. A number that training has moved since, as a schedule does the learning rate, is
/// scaled.
Changes apply_changed_settings(State& parts, const State& given);

}  // namespace stoker::trainer
