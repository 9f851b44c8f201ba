// How the ranks of a run keep in step, and decide together.

#include "stoker/trainer/loop.h"

namespace stoker::trainer {

/// Several ranks can save only between windows, so until then they go on.
void Loop::decide_together() {
  if (accelerator_.world_size() == 1) {
    is_stopping_ = trainer_.is_asked_to_stop_;
    return;
  }
  if (accelerator_.has_open_window()) return;
  constexpr double kAsked = 0.5;  // Below any signal's number.
  const double own =
      std::max<double>(StopSignals::noted(), trainer_.is_asked_to_stop_ ? kAsked : 0);
  const double reason = accelerator_.barrier("the Trainer's next batch", own);
  is_stopping_ = reason == kAsked;
  agreed_signal_ = static_cast<int>(reason);
}

void Loop::stop_if_signalled() {
  if (accelerator_.world_size() > 1) {
    if (agreed_signal_ == 0) return;
    StopSignals::note(agreed_signal_);
  }
  is_whole_ = true;
  StopSignals::throw_if_noted();
  is_whole_ = false;
}

bool Loop::add_to_means(const Tree* step, double count) {
  if (accelerator_.world_size() == 1) {
    progress_.of_window.add(*step, count);
    samples_since_log_ += count;
    return accelerator_.cursor().is_exhausted();
  }
  Means own;
  if (step) own.add(*step, count);
  const double copies = static_cast<double>(accelerator_.world_size()) /
                        static_cast<double>(accelerator_.data_ranks());
  bool is_over = true;
  const State mine =
      State::List{own.state_dict(), count, !step || accelerator_.cursor().is_exhausted()};
  for (const State& theirs : accelerator_.all_gather_object("the end of a batch", mine)) {
    progress_.of_window.add_sums(theirs.list()[0]);
    samples_since_log_ += theirs.list()[1].number() / copies;
    is_over = is_over && theirs.list()[2].flag();
  }
  return is_over;
}

}  // namespace stoker::trainer
