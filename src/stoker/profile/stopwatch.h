#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "stoker/dispatch/profiler.h"
#include "stoker/report.h"

namespace stoker::profile {

class Lap;

/// Keeps an Accelerator's `Timing`: each moment belongs to the latest `Lap` that is still open. On
/// a CPU, it also times the ops of one step in about a hundred. It never waits for a device, and
/// any thread may use it.
class Stopwatch : public std::enable_shared_from_this<Stopwatch> {
 public:
  explicit Stopwatch(bool is_of_host) : is_of_host_(is_of_host) {}

  /// After each backward pass.
  void count_step();

  Timing timing() const;

  /// For a `Lap`, at its start and its end.
  void open(const Lap& lap);
  void close(const Lap& lap);

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr size_t kPhases = static_cast<size_t>(Phase::other) + 1;
  static constexpr size_t kKindsOfWork = static_cast<size_t>(Work::embedding_rows) + 1;

  /// The time between two changes of phase, and how things stood when it began.
  struct Interval {
    Phase phase;
    Clock::time_point start;
    std::array<double, kKindsOfWork> work;
  };

  struct Sample {
    double seconds = 0;
    dispatch::OpTimes ops;

    void add(const Sample& other);
  };

  void end_interval();
  void add_seconds(Phase phase, double seconds);
  void begin_interval();

  bool is_of_host_;
  mutable std::mutex mutex_;
  std::vector<const Lap*> laps_;
  std::optional<Interval> interval_;  ///< Nothing before the first lap.
  int64_t steps_ = 0;
  std::array<double, kPhases> seconds_{};
  std::array<double, kKindsOfWork> work_{};
  double undecided_seconds_ = 0;  ///< Of the latest forward pass, until its step is counted.
  Sample undecided_sample_;

  int64_t steps_before_sample_ = 2;  ///< By then the optimizer has made its state.
  std::optional<Sample> unfinished_;
  std::optional<dispatch::OpRecorder> recorder_;
  Sample samples_;
  int64_t sampled_steps_ = 0;
};

/// Gives its lifetime to a phase. Laps may end in any order. A forward pass that no backward pass
/// follows counts as `evaluate`, since a scope cannot tell beforehand what it is for.
class [[nodiscard]] Lap {
 public:
  Lap(Stopwatch& stopwatch, Phase phase);
  ~Lap();
  Lap(const Lap&) = delete;
  Lap& operator=(const Lap&) = delete;

  Phase phase() const { return phase_; }

 private:
  std::shared_ptr<Stopwatch> stopwatch_;
  Phase phase_;
};

}  // namespace stoker::profile
