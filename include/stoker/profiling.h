#pragma once

// Measuring a run: traces, timings, and the CPU memory pool's counts.

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include "stoker/core/errors.h"
#include "stoker/core/host.h"

namespace stoker {

/// Records training steps with torch's profiler, and writes a trace that Perfetto opens.
///
///     auto trace = stoker::profile_training();
///     for (const stoker::Tree& batch : accelerator.dataloader()) {
///       accelerator.step(batch, forward);
///       trace.step();
///     }
///     trace.print_top(10);
///
/// It belongs to the thread that makes it, and no other profiler may run there.
class Trace {
 public:
  /// Lets `warmup_steps` pass, and then records `active_steps`. Throws at once if the file cannot
  /// be written.
  Trace(int64_t active_steps, const Path& output_path, int64_t warmup_steps = 0,
        std::shared_ptr<Host> host = std::make_shared<Host>());

  /// Calls `finish`, and turns its failure into a warning.
  ~Trace();

  /// @cond internal
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;
  /// @endcond

  /// Ends a step. After the last that is to be recorded, it finishes.
  void step();

  /// Stops recording and writes the file, if that is still to be done.
  void finish();

  /// Finishes, and returns the milliseconds in each phase over all steps.
  std::map<std::string, double> phases();

  /// Finishes, and prints the phases and the `n` costliest ops and kernels.
  void print_top(int64_t n = 10);

  /// The number of steps that have been recorded.
  int64_t steps() const { return steps_; }

 private:
  struct Recording;

  void start();

  int64_t active_steps_;
  Path path_;
  int64_t warmup_left_;
  std::shared_ptr<Host> host_;
  int64_t steps_ = 0;
  std::unique_ptr<Recording> recording_;
};

/// Starts a Trace of `active_steps` steps after `warmup_steps`.
inline Trace profile_training(int64_t active_steps = 20, const Path& output_path = "trace.json",
                              int64_t warmup_steps = 0) {
  return {active_steps, output_path, warmup_steps};
}

/// How long one call takes.
struct BenchmarkResult {
  double mean_ms = 0;      ///< The mean, in milliseconds.
  double median_ms = 0;    ///< The median.
  double std_ms = 0;       ///< The standard deviation.
  double min_ms = 0;       ///< The fastest call.
  double max_ms = 0;       ///< The slowest call.
  double throughput = 0;   ///< Samples a second, at the mean.
  int64_t batch_size = 0;  ///< Samples in each call.
  int64_t n_runs = 0;      ///< Calls that were timed.

  /// The times, for printing.
  std::string text() const;
};

/// Times `n_runs` calls of `work`, after `n_warmup` that are not timed. Each time includes whatever
/// the call has queued on a GPU.
BenchmarkResult benchmark(const std::function<void()>& work, int64_t batch_size,
                          int64_t n_runs = 100, int64_t n_warmup = 10);

/// Prints both side by side. Returns how many times as fast `other` is for each sample, by the
/// medians.
double compare_speedup(const BenchmarkResult& baseline, const BenchmarkResult& other,
                       const std::shared_ptr<Host>& host = std::make_shared<Host>());

/// The bytes in the memory pool, which new CPU tensors come from once Stoker has been used.
struct PoolStats {
  int64_t live_bytes = 0;  ///< Exactly what live tensors asked for.
  int64_t peak_bytes = 0;  ///< The most that has been live since `reset_pool_peak`.
  int64_t held_bytes = 0;  ///< What the pool has taken from the system, at most.
};

/// What the pool holds now, and its peak.
PoolStats pool_stats();

/// Starts the peak again from what is live now.
void reset_pool_peak();

}  // namespace stoker
