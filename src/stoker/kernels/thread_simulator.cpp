#include "stoker/kernels/thread_simulator.h"

#include <c10/util/Exception.h>
#include <c10/util/ScopeExit.h>

#include <chrono>
#include <utility>

namespace stoker::kernels {
namespace {

thread_local ThreadSimulator* innermost_simulator = nullptr;

}  // namespace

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
