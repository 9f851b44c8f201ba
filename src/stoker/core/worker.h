#pragma once

#include <functional>
#include <future>
#include <memory>

namespace stoker {

/// A thread that runs jobs in the order in which they are posted. It takes no signals.
class Worker {
 public:
  Worker();
  /// Finishes the jobs first.
  ~Worker();
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  /// The result rethrows what the job throws. What the job holds is let go of before it is ready.
  std::future<void> post(std::function<void()> job);

  /// Returns when every job posted so far has run.
  void wait();

 private:
  struct Queue;
  std::unique_ptr<Queue> queue_;
};

inline bool is_ready(const std::future<void>& job) {
  return job.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

}  // namespace stoker
