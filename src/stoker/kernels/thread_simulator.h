#pragma once

#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace stoker::kernels {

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
