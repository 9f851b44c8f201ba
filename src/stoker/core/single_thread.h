#pragma once

#include <ATen/Parallel.h>
#include <dlfcn.h>

namespace stoker {

/// While it lives, torch's ops on this thread use no other threads. torch's own setting is for the
/// whole process.
class [[nodiscard]] SingleThreadGuard {
 public:
  // Asking comes first: torch sets a thread up at its first use, which would undo the change.
  SingleThreadGuard() : threads_(at::get_num_threads()) { set_own_threads(1); }
  ~SingleThreadGuard() { set_own_threads(threads_); }
  SingleThreadGuard(const SingleThreadGuard&) = delete;
  SingleThreadGuard& operator=(const SingleThreadGuard&) = delete;

 private:
  static void set_own_threads(int count) {
    static const auto set =
        reinterpret_cast<void (*)(int)>(dlsym(RTLD_DEFAULT, "omp_set_num_threads"));
    if (set) set(count);
  }

  int threads_;
};

}  // namespace stoker
