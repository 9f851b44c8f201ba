#include "stoker/core/worker.h"

#include <pthread.h>
#include <unistd.h>

#include <condition_variable>
#include <csignal>
#include <deque>
#include <mutex>
#include <stdexcept>
#include <thread>
#include <utility>
#include <vector>

namespace stoker {
namespace {

struct PostedJob {
  std::function<void()> run;
  std::promise<void> done;
};

/// Every worker's unfinished jobs, under one lock, so that a child of fork() finds them in order.
struct Backlogs {
  Backlogs() noexcept;

  std::mutex mutex;
  std::vector<std::deque<PostedJob>*> of_workers;
};

// Made as the library loads, so that fork() takes this lock after those of any code that posts. It
// is never destroyed, since workers may run while the process exits.
Backlogs& backlogs = *new Backlogs;

/// A child has none of the threads, and would wait for their jobs for ever.
void fail_inherited_jobs() {
  for (std::deque<PostedJob>* jobs : std::exchange(backlogs.of_workers, {})) {
    for (PostedJob& job : *jobs) {
      job.done.set_exception(std::make_exception_ptr(std::runtime_error(
          "this work was begun before fork(), and only the parent process can finish it; wait for "
          "it before forking")));
    }
  }
  backlogs.mutex.unlock();
}

Backlogs::Backlogs() noexcept {
  pthread_atfork([] { backlogs.mutex.lock(); }, [] { backlogs.mutex.unlock(); },
                 &fail_inherited_jobs);
}

}  // namespace

struct Worker::Queue {
  void serve() {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    while (std::function<void()> run = next()) {
      std::exception_ptr error;
      try {
        std::exchange(run, nullptr)();
      } catch (...) {
        error = std::current_exception();
      }
      finish(error);
    }
  }

  /// Null once the queue is closed and empty. The job stays in it while it runs.
  std::function<void()> next() {
    std::unique_lock lock(backlogs.mutex);
    changed.wait(lock, [&] { return is_closed || !jobs.empty(); });
    if (!jobs.empty()) return std::exchange(jobs.front().run, nullptr);
    std::erase(backlogs.of_workers, &jobs);
    return nullptr;
  }

  void finish(const std::exception_ptr& error) {
    std::unique_lock lock(backlogs.mutex);
    std::promise<void> done = std::move(jobs.front().done);
    jobs.pop_front();
    error ? done.set_exception(error) : done.set_value();
    lock.unlock();  // Letting go of a host's error may take the host's own lock.
  }

  pid_t process = getpid();
  std::condition_variable changed;
  std::deque<PostedJob> jobs;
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
    const std::scoped_lock lock(backlogs.mutex);
    queue_->is_closed = true;
  }
  queue_->changed.notify_one();
  queue_->thread.join();
}

std::future<void> Worker::post(std::function<void()> job) {
  if (queue_ && queue_->process != getpid()) std::ignore = queue_.release();
  const std::scoped_lock lock(backlogs.mutex);
  if (!queue_) {
    queue_ = std::make_unique<Queue>();
    backlogs.of_workers.push_back(&queue_->jobs);
  }
  queue_->jobs.push_back({std::move(job), {}});
  queue_->changed.notify_one();
  return queue_->jobs.back().done.get_future();
}

void Worker::wait() {
  if (queue_ && queue_->process == getpid()) post([] {}).wait();
}

}  // namespace stoker
