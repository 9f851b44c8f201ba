// Prints this machine's multiply-add peak in GFLOP/s and its memory bandwidth in GB/s:
//   limits THREADS

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <barrier>
#include <chrono>
#include <cstdlib>
#include <iostream>
#include <memory>
#include <thread>
#include <vector>

namespace {

#ifdef __AVX512F__
constexpr int kBytes = 64;
#elif defined(__AVX__)
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif
using Vec [[gnu::vector_size(kBytes)]] = float;

/// The shortest of several runs of `work(thread)` on all threads at once, in seconds.
template <class Work>
double best_seconds(int threads, const Work& work) {
  using Clock = std::chrono::steady_clock;
  constexpr int kRuns = 10;
  std::vector<Clock::time_point> marks;
  marks.reserve(kRuns + 1);
  std::barrier gate(threads, [&]() noexcept { marks.push_back(Clock::now()); });
  {
    std::vector<std::jthread> team;
    team.reserve(threads);
    for (int thread = 0; thread < threads; ++thread) {
      team.emplace_back([&, thread] {
        gate.arrive_and_wait();
        for (int run = 0; run < kRuns; ++run) {
          work(thread);
          gate.arrive_and_wait();
        }
      });
    }
  }
  std::chrono::duration<double> best = marks[1] - marks[0];
  for (int run = 1; run < kRuns; ++run) best = std::min<decltype(best)>(best, marks[run + 1] - marks[run]);
  return best.count();
}

double multiply_add_peak(int threads) {
  constexpr int kChains = 12;  // More than the latency times the number of units.
  constexpr int kRounds = 10'000'000;
  const double seconds = best_seconds(threads, [](int thread) {
    std::array<Vec, kChains> chains{};
    for (int i = 0; i < kChains; ++i) chains[i] += static_cast<float>(i + thread);
    for (int round = 0; round < kRounds; ++round) {
#pragma GCC unroll 12
      for (Vec& chain : chains) chain = chain * 0.999F + 0.5F;
    }
    Vec total{};
#pragma GCC unroll 12
    for (const Vec& chain : chains) total += chain;
    [[maybe_unused]] const volatile float used = total[0];
  });
  return 2.0 * kChains * kRounds * (kBytes / 4.0) * threads / seconds / 1e9;
}

/// y += a x over arrays far larger than any cache: two reads and a write for each element.
double bandwidth(int threads) {
  constexpr size_t kArrayBytes = size_t{512} << 20;
  const std::unique_ptr<void, void (*)(void*)> memory(
      std::aligned_alloc(size_t{2} << 20, 2 * kArrayBytes), std::free);
  madvise(memory.get(), 2 * kArrayBytes, MADV_HUGEPAGE);
  const size_t share = kArrayBytes / kBytes / threads;
  const auto x_of = [&](int thread) { return static_cast<Vec*>(memory.get()) + 2 * share * thread; };
  best_seconds(threads, [&](int thread) { std::fill_n(x_of(thread), 2 * share, Vec{} + 1); });
  const double seconds = best_seconds(threads, [&](int thread) {
    const Vec* x = x_of(thread);
    Vec* y = x_of(thread) + share;
    for (size_t i = 0; i < share; ++i) y[i] += 0.5F * x[i];
  });
  return 3.0 * kArrayBytes / seconds / 1e9;
}

}  // namespace

int main(int argc, char** argv) {
  const auto threads = static_cast<int>(argc == 2 ? std::strtol(argv[1], nullptr, 10) : 0);
  if (threads < 1) {
    std::cerr << "usage: limits THREADS\n";
    return 2;
  }
  std::cout << multiply_add_peak(threads) << ' ' << bandwidth(threads) << '\n';
}
