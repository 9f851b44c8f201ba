#include "stoker/core/worker.h"

#include <unistd.h>

#include <condition_variable>
#include <csignal>
#include <deque>
#include <mutex>
#include <thread>
#include <utility>

namespace stoker {

struct Worker::Queue {
  void serve() {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    while (true) {
      std::unique_lock lock(mutex);
      changed.wait(lock, [&] { return is_closed || !jobs.empty(); });
      if (jobs.empty()) return;
      std::packaged_task<void()> job = std::move(jobs.front());
      jobs.pop_front();
      lock.unlock();
      job();
    }
  }

  pid_t process = getpid();
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::packaged_task<void()>> jobs;
  bool is_closed = false;
  std::thread thread{[this] { serve(); }};
};

Worker::Worker() = default;

// A child of fork() inherits a queue without its thread, and can only abandon it.

Worker::~Worker() {
  if (!queue_ || queue_->process != getpid()) {
    std::ignore = queue_.release();
    return;
  }
  {
    const std::scoped_lock lock(queue_->mutex);
    queue_->is_closed = true;
  }
  queue_->changed.notify_one();
  queue_->thread.join();
}

std::future<void> Worker::post(std::function<void()> job) {
  if (queue_ && queue_->process != getpid()) std::ignore = queue_.release();
  if (!queue_) queue_ = std::make_unique<Queue>();
  const std::scoped_lock lock(queue_->mutex);
  queue_->jobs.emplace_back([job = std::move(job)]() mutable { std::exchange(job, nullptr)(); });
  queue_->changed.notify_one();
  return queue_->jobs.back().get_future();
}

void Worker::wait() {
  if (queue_ && queue_->process == getpid()) post([] {}).wait();
}

}  // namespace stoker
