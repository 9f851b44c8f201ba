#pragma once

#include <pybind11/pybind11.h>

namespace stoker::python {

/// Holds off Python's garbage collector while a model's or an optimizer's state is listed or
/// converted. That makes a few short-lived containers for each tensor. Collections meanwhile would
/// take them for long-lived ones, and so bring on passes over the whole heap. Needs the GIL.
class CollectorPause {
 public:
  CollectorPause() : was_enabled_(PyGC_Disable() != 0) { is_paused = is_paused || was_enabled_; }

  ~CollectorPause() {
    if (was_enabled_) end();
  }

  CollectorPause(const CollectorPause&) = delete;
  CollectorPause& operator=(const CollectorPause&) = delete;

  /// Also for a forked child, which may lack the thread that has paused it.
  static void end() {
    if (std::exchange(is_paused, false)) PyGC_Enable();
  }

 private:
  static inline bool is_paused = false;
  bool was_enabled_;
};

}  // namespace stoker::python
