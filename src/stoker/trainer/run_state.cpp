#include "stoker/trainer/run_state.h"

#include "stoker/optim/saved.h"
#include "stoker/trainer/settings.h"

namespace stoker::trainer {

const State& RunState::given_settings() {
  if (given_settings_.is_none()) given_settings_ = settings_of(engine_);
  return given_settings_;
}

checkpoint::Parts RunState::parts() {
  using checkpoint::Part;
  const State& settings = given_settings();
  checkpoint::Parts parts = engine_.checkpointer.parts();
  progress_.book_windows(engine_.tracker);
  // The loop decides by the modes, even by those that a hook has left for evaluation.
  std::ranges::find(parts, "modes", &Part::name)->object =
      optim::saved_modes(engine_.context.model);
  weights_.adapt_checkpoint(parts);
  const auto add = [&](const char* name, Stateful object) {
    parts.push_back({name, std::move(object), Part::IfAbsent::ignore});
  };
  if (task_.swa) add("swa", engine_.strategy->with_shards(optim::saved(*task_.swa)));
  add("trainer", Stateful::of(progress_));
  add("log_names", Stateful::of(log_entries_));
  const auto read_elsewhere = [](const State& /*saved*/) {};
  add("settings", {[&settings] { return settings; }, read_elsewhere});
  add(BestTracker::kPart, {[this] { return best_.part(); }, read_elsewhere});
  return parts;
}

void RunState::restore(const State& saved, const Path& directory) {
  engine_.checkpointer.restore(parts(), saved, "the checkpoint " + io::quoted(directory));
  if (!saved.find("trainer")) {
    const checkpoint::Place place{engine_.tracker.counts().updates};
    progress_ = {.epoch = engine_.cursor.position().epoch,
                 .place = place,
                 .settled_update = place.updates,
                 .checked = place};
  }
  weights_.after_loading(saved);
  best_.after_loading(saved);
}

}  // namespace stoker::trainer
