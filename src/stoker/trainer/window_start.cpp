#include "stoker/trainer/window_start.h"

#include "stoker/core/random.h"
#include "stoker/engine/update_tracker.h"

namespace stoker::trainer {

WindowStart::WindowStart(Accelerator& accelerator, Progress& progress)
    : accelerator_(accelerator),
      progress_(progress),
      attempts_(accelerator.tracker().attempts()),
      place_(progress.place),
      of_window_(progress.of_window) {
  // A run that was loaded or stopped within a window can go back only as far as that.
  if (accelerator.has_open_window()) {
    const auto on_disk = accelerator.copies_within_budget();
    for (const checkpoint::Part& part : accelerator.parts()) {
      if (part.name == "model" || part.name == "accelerator") {
        kept_.emplace_back(part.object, part.object.save().snapshot());
      }
    }
  }
  const auto keep = [&](const Stateful& object) { kept_.emplace_back(object, object.save()); };
  accelerator.cursor().finish_round();
  keep(Stateful::of(accelerator.cursor()));
  if (accelerator.world_size() > 1) return;  // The ranks' generators are parted at a first batch.
  keep(global_generators(accelerator.device(), std::make_shared<Host>()));
  restore_host_ = accelerator.attachments().host->keep_random_state();
}

bool WindowStart::is_ahead() const { return accelerator_.tracker().attempts() == attempts_; }

void WindowStart::go_back() {
  accelerator_.attachments().host->without_interrupts([&] {
    accelerator_.discard();
    for (const auto& [object, state] : kept_) object.load(state);
    if (restore_host_) restore_host_();
    progress_.place = place_;
    progress_.of_window = of_window_;
  });
}

}  // namespace stoker::trainer
