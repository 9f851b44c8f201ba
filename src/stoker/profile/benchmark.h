#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "stoker/core/host.h"

namespace stoker {

/// How long one call takes.
struct BenchmarkResult {
  double mean_ms = 0;
  double median_ms = 0;
  double std_ms = 0;  ///< The spread: the calls' standard deviation.
  double min_ms = 0;
  double max_ms = 0;
  double throughput = 0;  ///< Samples a second, at the mean.
  int64_t batch_size = 0;
  int64_t n_runs = 0;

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

}  // namespace stoker
