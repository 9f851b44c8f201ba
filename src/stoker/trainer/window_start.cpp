#include "stoker/trainer/window_start.h"

#include "stoker/core/random.h"

namespace stoker::trainer {

WindowStart::WindowStart(engine::Engine& engine, Progress& progress)
    : engine_(engine),
      progress_(progress),
      attempts_(engine.tracker.attempts()),
      place_(progress.place),
      of_window_(progress.of_window) {
  // A run that was loaded or stopped within a window can go back only as far as that.
  if (engine.accumulator.is_open()) {
    const auto on_disk = engine.checkpointer.spill_copies();
    for (const checkpoint::Part& part : engine.checkpointer.parts()) {
      if (part.name == "model" || part.name == "accelerator") {
        kept_.emplace_back(part.object, part.object.save().snapshot());
      }
    }
  }
  const auto keep = [&](const Stateful& object) { kept_.emplace_back(object, object.save()); };
  engine.cursor.finish_round();
  keep(Stateful::of(engine.cursor));
  if (engine.strategy->world_size() > 1)
    return;  // The ranks' generators are seeded at a first batch.
  keep(global_generators(engine.context.device, std::make_shared<Host>()));
  restore_host_ = engine.context.attachments.host->keep_random_state();
}

bool WindowStart::is_update_outstanding() const { return engine_.tracker.attempts() == attempts_; }

void WindowStart::go_back() {
  engine_.context.attachments.host->without_interrupts([&] {
    engine_.accumulator.discard();
    for (const auto& [object, state] : kept_) object.load(state);
    if (restore_host_) restore_host_();
    progress_.place = place_;
    progress_.of_window = of_window_;
  });
}

}  // namespace stoker::trainer
