#pragma once

#include <pthread.h>

#include <mutex>

namespace stoker {

/// The one mutex for whatever `Tag` names. It is held across fork(), so that a child never inherits
/// it from a thread that does not exist there.
template <class Tag>
std::mutex& fork_safe_mutex() {
  static std::mutex mutex;
  constexpr auto kUnlock = [] { mutex.unlock(); };
  [[maybe_unused]] static const int arranged =
      pthread_atfork([] { mutex.lock(); }, kUnlock, kUnlock);
  return mutex;
}

}  // namespace stoker
