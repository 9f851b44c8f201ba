#pragma once

#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace stoker::kernels {

/// How many of torch's intra-op threads a loop started here would get.
int thread_count();

/// Calls `work(task)` for each task below `count`, on torch's intra-op threads.
///
/// A thread starts on its own contiguous share, so that successive kernels find their data in the
/// same core's cache, and then steals from the others, so that a delayed core holds up nobody.
void for_each_task(int64_t count, c10::function_ref<void(int64_t)> work);

/// Calls `work(begin, end)` on chunks of [0, size). The chunks depend on `grain` alone.
void parallel_for(int64_t size, int64_t grain, c10::function_ref<void(int64_t, int64_t)> work);

/// Elements per task of a loop that is bound by memory: enough to pay for waking a thread.
inline constexpr int64_t kElementsPerTask = 16384;

constexpr int64_t rows_per_task(int64_t row_size) {
  return row_size >= kElementsPerTask ? 1 : kElementsPerTask / row_size;
}

/// Calls `work(row)` for each of `rows` rows of `row_size` > 0 elements.
template <class Work>
void for_each_row(int64_t rows, int64_t row_size, const Work& work) {
  parallel_for(rows, rows_per_task(row_size), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) work(row);
  });
}

inline constexpr int64_t kWorkspaceFloats = int64_t{512} * 1024;

/// The calling thread's `kWorkspaceFloats` of scratch. Its address is fixed, so it stays cached.
float* workspace();

/// Uninitialised, 64-byte aligned scratch from torch's CPU allocator.
std::shared_ptr<float> allocate_floats(int64_t count);

/// Shows how kernels would share their work out on a machine with more cores than this one.
///
/// While it lives, the calling thread's kernels plan for `threads` threads, but run their tasks one
/// after another and time each.
class ThreadSimulator {
 public:
  struct Loop {
    std::string kernel;           ///< Empty for a loop outside any job.
    std::vector<double> seconds;  ///< Of each task.
  };

  explicit ThreadSimulator(int threads);
  ~ThreadSimulator();
  ThreadSimulator(const ThreadSimulator&) = delete;
  ThreadSimulator& operator=(const ThreadSimulator&) = delete;

  /// The calling thread's, or null.
  static ThreadSimulator* current();

  int threads() const { return is_in_task_ ? 1 : threads_; }
  const std::vector<Loop>& loops() const { return loops_; }

  /// Names the loops that follow.
  void set_kernel(std::string_view name) { kernel_ = name; }

  void run(int64_t tasks, c10::function_ref<void(int64_t)> work);

 private:
  int threads_;
  ThreadSimulator* outer_;
  bool is_in_task_ = false;
  std::string kernel_;
  std::vector<Loop> loops_;
};

}  // namespace stoker::kernels
