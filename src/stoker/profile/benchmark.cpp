#include <algorithm>
#include <chrono>
#include <cmath>
#include <iomanip>
#include <numeric>
#include <sstream>

#include "stoker/core/options.h"
#include "stoker/hardware/device.h"
#include "stoker/profiling.h"

namespace stoker {

std::string BenchmarkResult::text() const {
  std::ostringstream text;
  text << std::fixed << std::setprecision(3) << "median " << median_ms << " ms, mean " << mean_ms
       << " +- " << std_ms << " ms, " << std::setprecision(1) << throughput << " samples/s ("
       << n_runs << " runs of " << batch_size << ')';
  return text.str();
}

BenchmarkResult benchmark(const std::function<void()>& work, int64_t batch_size, int64_t n_runs,
                          int64_t n_warmup) {
  TORCH_CHECK_VALUE(work, "benchmark needs a function to time");
  at_least(1).check("batch_size", batch_size);
  at_least(1).check("n_runs", n_runs);
  at_least(0).check("n_warmup", n_warmup);
  for (int64_t run = 0; run < n_warmup; ++run) work();
  synchronize_all();

  std::vector<double> times;
  for (int64_t run = 0; run < n_runs; ++run) {
    const auto start = std::chrono::steady_clock::now();
    work();
    synchronize_all();
    times.push_back(
        std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start)
            .count());
  }

  std::ranges::sort(times);
  const auto count = static_cast<double>(n_runs);
  const double mean = std::accumulate(times.begin(), times.end(), 0.0) / count;
  double squares = 0;
  for (const double time : times) squares += (time - mean) * (time - mean);
  return {.mean_ms = mean,
          .median_ms = (times[(n_runs - 1) / 2] + times[n_runs / 2]) / 2,
          .std_ms = std::sqrt(squares / std::max(count - 1, 1.0)),
          .min_ms = times.front(),
          .max_ms = times.back(),
          .throughput = static_cast<double>(batch_size) * 1000 / mean,
          .batch_size = batch_size,
          .n_runs = n_runs};
}

double compare_speedup(const BenchmarkResult& baseline, const BenchmarkResult& other,
                       const std::shared_ptr<Host>& host) {
  const auto for_a_sample = [](const BenchmarkResult& result) {
    TORCH_CHECK_VALUE(result.batch_size > 0 && result.median_ms > 0,
                      "compare_speedup needs two results of benchmark, but got ", result.text());
    return result.median_ms / static_cast<double>(result.batch_size);
  };
  const double speedup = for_a_sample(baseline) / for_a_sample(other);
  std::ostringstream table;
  const auto row = [&](const char* name, const auto& left, const auto& right) {
    table << std::left << std::setw(12) << name << std::right << std::setw(14) << left
          << std::setw(14) << right << '\n';
  };
  table << std::fixed << std::setprecision(3);
  row("", "baseline", "other");
  row("batch size", baseline.batch_size, other.batch_size);
  row("median, ms", baseline.median_ms, other.median_ms);
  row("mean, ms", baseline.mean_ms, other.mean_ms);
  row("spread, ms", baseline.std_ms, other.std_ms);
  table << std::setprecision(1);
  row("samples/s", baseline.throughput, other.throughput);
  table << "Speed-up: " << std::setprecision(2) << speedup << 'x';
  host->print(table.str());
  return speedup;
}

}  // namespace stoker
