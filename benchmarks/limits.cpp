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
  constexpr int kRuns = 30;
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
  for (int run = 1; run < kRuns; ++run)
    best = std::min<decltype(best)>(best, marks[run + 1] - marks[run]);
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

/// The traffic of an optimizer's update, on arrays far larger than any cache: five are read and
/// four of them written back. Fewer streams than that do not reach the memory's limit.
double bandwidth(int threads) {
  constexpr size_t kArrays = 5;
  constexpr size_t kTotalBytes = size_t{1280} << 20;
  const std::unique_ptr<void, void (*)(void*)> memory(
      std::aligned_alloc(size_t{2} << 20, kTotalBytes), std::free);
  madvise(memory.get(), kTotalBytes, MADV_HUGEPAGE);
  const size_t length =
      kTotalBytes / kBytes / kArrays / threads - 7;  // Odd, to use all cache sets.
  const auto arrays_of = [&](int thread) {
    return static_cast<Vec*>(memory.get()) + kArrays * length * thread;
  };
  best_seconds(threads,
               [&](int thread) { std::fill_n(arrays_of(thread), kArrays * length, Vec{} + 1); });
  const double seconds = best_seconds(threads, [&](int thread) {
    Vec* const arrays = arrays_of(thread);
    for (size_t i = 0; i < length; ++i) {
#pragma GCC unroll 4
      for (size_t array = 1; array < kArrays; ++array) arrays[array * length + i] += arrays[i];
    }
  });
  return static_cast<double>((2 * kArrays - 1) * length * kBytes * threads) / seconds / 1e9;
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
