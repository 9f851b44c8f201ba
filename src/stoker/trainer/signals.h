#pragma once

#include "stoker/trainer.h"

namespace stoker::trainer {

/// While one lives, SIGTERM is only noted. So is the first SIGINT, unless the program handles that
/// itself. Afterwards, the program's own handler gets the signal, and if no run has stopped for it,
/// it takes its usual course.
class StopSignals {
 public:
  StopSignals();
  ~StopSignals();
  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;

  /// For hosts that take a signal themselves. 0 takes a note back.
  static void note(int signal);

  static int noted();
  static void throw_if_noted();
};

/// For a loader's worker process. Schedulers and terminals signal a whole group, and a worker that
/// died of that would take the run down before it could save. So only its parent can stop it.
void shield_worker();

}  // namespace stoker::trainer
