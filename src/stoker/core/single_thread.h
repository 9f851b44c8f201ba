#pragma once

namespace stoker {

/// While it lives, torch's ops on this thread use no other threads. torch's own setting is for the
/// whole process.
class [[nodiscard]] SingleThreadGuard {
 public:
  SingleThreadGuard();
  ~SingleThreadGuard();
  SingleThreadGuard(const SingleThreadGuard&) = delete;
  SingleThreadGuard& operator=(const SingleThreadGuard&) = delete;

 private:
  int threads_;
};

}  // namespace stoker
