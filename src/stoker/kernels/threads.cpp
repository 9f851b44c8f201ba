#include "stoker/kernels/threads.h"

#include <ATen/Parallel.h>
#include <c10/core/CPUAllocator.h>
#include <c10/util/Exception.h>
#include <c10/util/ScopeExit.h>
#include <dlfcn.h>
#include <pthread.h>
#include <sys/mman.h>
#include <torch/csrc/stable/c/shim.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <exception>
#include <new>
#include <utility>
#include <vector>

#include "stoker/kernels/job.h"

namespace stoker::kernels {
namespace {

struct alignas(64) TaskRange {
  std::atomic<int64_t> next;
  int64_t end = 0;
};

struct ParallelLoop {
  static void run(int64_t thread, int64_t /*end*/, void* context) noexcept {
    auto& loop = *static_cast<ParallelLoop*>(context);
    try {
      for (size_t turn = 0; turn < loop.ranges.size(); ++turn) {
        TaskRange& range = loop.ranges[(thread + turn) % loop.ranges.size()];
        while (range.next.load(std::memory_order_relaxed) < range.end) {
          const int64_t task = range.next.fetch_add(1, std::memory_order_relaxed);
          if (task < range.end) loop.work(task);
        }
      }
    } catch (...) {
      if (!loop.failed.test_and_set()) loop.error = std::current_exception();
    }
  }

  c10::function_ref<void(int64_t)> work;
  std::vector<TaskRange> ranges;
  std::atomic_flag failed;
  std::exception_ptr error;
};

/// A child of fork() has none of OpenMP's threads, and would wait for them for ever. So they are
/// dismissed before a fork, and each process starts its own when it next needs them.
void dismiss_threads_before_forks() {
  static const auto pause =
      reinterpret_cast<int (*)(int)>(dlsym(RTLD_DEFAULT, "omp_pause_resource_all"));
  constexpr int kSoftly = 1;  // Settings such as the number of threads are kept.
  [[maybe_unused]] static const bool is_arranged =
      pause && pthread_atfork([] { pause(kSoftly); }, nullptr, nullptr) == 0;
}

float* allocate_workspace() {
  constexpr size_t kBytes = kWorkspaceFloats * sizeof(float);
  void* memory = std::aligned_alloc(kBytes, kBytes);
  if (memory == nullptr) throw std::bad_alloc();
  // One huge page maps evenly onto the physically indexed L2 cache; small pages collide.
  madvise(memory, kBytes, MADV_HUGEPAGE);
  return static_cast<float*>(memory);
}

thread_local ThreadSimulator* innermost_simulator = nullptr;

}  // namespace

int thread_count() {
  if (const ThreadSimulator* simulator = ThreadSimulator::current()) return simulator->threads();
  return at::in_parallel_region() ? 1 : at::get_num_threads();
}

void for_each_task(int64_t count, c10::function_ref<void(int64_t)> work) {
  if (ThreadSimulator* simulator = ThreadSimulator::current()) return simulator->run(count, work);
  const int64_t threads = count <= 1 ? 1 : std::min<int64_t>(thread_count(), count);
  if (threads == 1) {
    for (int64_t task = 0; task < count; ++task) work(task);
    return;
  }
  dismiss_threads_before_forks();
  ParallelLoop loop{work, std::vector<TaskRange>(threads)};
  for (int64_t thread = 0; thread < threads; ++thread) {
    loop.ranges[thread].next.store(count * thread / threads, std::memory_order_relaxed);
    loop.ranges[thread].end = count * (thread + 1) / threads;
  }
  // Unlike the inline at::parallel_for, this runs on torch's own OpenMP runtime whatever our
  // compiler.
  torch_parallel_for(0, threads, /*grain_size=*/1, &ParallelLoop::run, &loop);
  if (loop.error) std::rethrow_exception(loop.error);
}

void parallel_for(int64_t size, int64_t grain, c10::function_ref<void(int64_t, int64_t)> work) {
  for_each_task(divide_up(size, grain),
                [&](int64_t task) { work(task * grain, std::min(size, (task + 1) * grain)); });
}

float* workspace() {
  thread_local const std::unique_ptr<float, void (*)(void*)> memory(allocate_workspace(),
                                                                    std::free);
  return memory.get();
}

std::shared_ptr<float> allocate_floats(int64_t count) {
  const auto owner =
      std::make_shared<c10::DataPtr>(c10::GetCPUAllocator()->allocate(count * sizeof(float)));
  return {owner, static_cast<float*>(owner->get())};
}

ThreadSimulator::ThreadSimulator(int threads) : threads_(threads), outer_(innermost_simulator) {
  TORCH_CHECK_VALUE(threads > 0, "a simulation needs at least 1 thread, but got ", threads);
  innermost_simulator = this;
}

ThreadSimulator::~ThreadSimulator() { innermost_simulator = outer_; }

ThreadSimulator* ThreadSimulator::current() { return innermost_simulator; }

void ThreadSimulator::run(int64_t tasks, c10::function_ref<void(int64_t)> work) {
  using Clock = std::chrono::steady_clock;
  const bool is_nested = std::exchange(is_in_task_, true);
  const auto leave = c10::make_scope_exit([&] { is_in_task_ = is_nested; });
  Loop loop{kernel_};
  for (int64_t task = 0; task < tasks; ++task) {
    const Clock::time_point start = Clock::now();
    work(task);
    loop.seconds.push_back(std::chrono::duration<double>(Clock::now() - start).count());
  }
  if (!is_nested && tasks > 0) loops_.push_back(std::move(loop));
}

}  // namespace stoker::kernels
