#include "stoker/profile/stopwatch.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "stoker/runtime/work_counts.h"

namespace stoker::profile {
namespace {

/// A prime, so that samples fall on each place of an accumulation window in turn.
constexpr int64_t kStepsPerSample = 101;

bool trains_in(Phase phase) {
  return phase == Phase::forward || phase == Phase::backward || phase == Phase::update;
}

}  // namespace

Lap::Lap(Stopwatch& stopwatch, Phase phase)
    : stopwatch_(stopwatch.shared_from_this()), phase_(phase) {
  stopwatch_->open(*this);
}

Lap::~Lap() { stopwatch_->close(*this); }

void Stopwatch::open(const Lap& lap) {
  const std::scoped_lock lock(mutex_);
  end_interval();
  if (lap.phase() == Phase::forward && laps_.empty()) {
    add_seconds(Phase::evaluate, std::exchange(undecided_seconds_, 0));
    undecided_sample_ = {};
  }
  laps_.push_back(&lap);
  begin_interval();
}

void Stopwatch::close(const Lap& lap) {
  const std::scoped_lock lock(mutex_);
  end_interval();
  std::erase(laps_, &lap);
  begin_interval();
}

void Stopwatch::count_step() {
  const std::scoped_lock lock(mutex_);
  end_interval();
  add_seconds(Phase::forward, std::exchange(undecided_seconds_, 0));
  const Sample forward = std::exchange(undecided_sample_, {});
  ++steps_;
  if (unfinished_) {
    samples_.add(forward);
    samples_.add(*unfinished_);
    ++sampled_steps_;
    unfinished_.reset();
    steps_before_sample_ = kStepsPerSample;
  }
  if (--steps_before_sample_ <= 0 && !is_of_host_) unfinished_.emplace();
  begin_interval();
}

void Stopwatch::begin_interval() {
  const Phase phase = laps_.empty() ? Phase::other : laps_.back()->phase();
  if (unfinished_ && trains_in(phase)) {
    if (dispatch::OpRecorder::would_be_alone()) {
      recorder_.emplace();
    } else {
      unfinished_.reset();  // A later step tries again.
    }
  }
  Interval& interval = interval_.emplace(Interval{phase, Clock::now()});
  for (size_t kind = 0; kind < kKindsOfWork; ++kind) {
    interval.work[kind] = runtime::counted_work(static_cast<Work>(kind));
  }
}

void Stopwatch::end_interval() {
  if (!interval_) return;
  const auto& [phase, start, work_before] = *interval_;
  const double seconds = std::chrono::duration<double>(Clock::now() - start).count();
  if (phase == Phase::forward) {
    undecided_seconds_ += seconds;
  } else {
    add_seconds(phase, seconds);
  }
  if (recorder_ && unfinished_) {
    (phase == Phase::forward ? undecided_sample_ : *unfinished_).add({seconds, recorder_->times()});
    recorder_.reset();
  }
  if (phase == Phase::other) return;  // Any work then was not this Accelerator's.
  for (size_t kind = 0; kind < kKindsOfWork; ++kind) {
    work_[kind] += runtime::counted_work(static_cast<Work>(kind)) - work_before[kind];
  }
}

void Stopwatch::add_seconds(Phase phase, double seconds) {
  seconds_[static_cast<size_t>(steps_ == 0 && trains_in(phase) ? Phase::warm_up : phase)] +=
      seconds;
}

void Stopwatch::Sample::add(const Sample& other) {
  seconds += other.seconds;
  ops.add(other.ops);
}

Timing Stopwatch::timing() const {
  const std::scoped_lock lock(mutex_);
  Timing timing{.steps = steps_, .is_of_host = is_of_host_};
  for (size_t i = 0; i < kPhases; ++i) timing.phases[static_cast<Phase>(i)] = seconds_[i];
  for (size_t i = 0; i < kKindsOfWork; ++i) timing.work[static_cast<Work>(i)] = work_[i];
  timing.phases[Phase::evaluate] += undecided_seconds_;
  if (sampled_steps_ == 0) return timing;

  const auto steps = static_cast<double>(sampled_steps_);
  timing.sample = {sampled_steps_, samples_.seconds / steps, samples_.ops.kernel_seconds / steps};
  for (const auto& [op, total] : samples_.ops.torch_ops) {
    timing.sample.torch_ops.push_back(
        {op, total.seconds / steps, total.calls / steps, total.reason});
  }
  std::ranges::sort(timing.sample.torch_ops, std::greater(), &OpTime::seconds);
  return timing;
}

}  // namespace stoker::profile
