#pragma once

#include <memory>
#include <optional>

#include "stoker/core/host.h"
#include "stoker/core/span.h"
#include "stoker/io/file.h"
#include "stoker/profile/summary.h"

namespace stoker {

/// Records training steps with torch's profiler, and writes a trace that Perfetto opens.
///
///     auto trace = stoker::profile_training();
///     for (const stoker::Tree& batch : accelerator.dataloader()) {
///       accelerator.step(batch, forward);
///       trace.step();
///     }
///     trace.print_top(10);
///
/// It belongs to the thread that makes it, and no other profiler may run there.
class Trace {
 public:
  /// Lets `warmup_steps` pass, and then records `active_steps`. Throws at once if the file cannot
  /// be written.
  Trace(int64_t active_steps, const Path& output_path, int64_t warmup_steps = 0,
        std::shared_ptr<Host> host = std::make_shared<Host>());

  /// Calls `finish`, and turns its failure into a warning.
  ~Trace();
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;

  /// Ends a step. After the last that is to be recorded, it finishes.
  void step();

  /// Stops recording and writes the file, if that is still to be done.
  void finish();

  /// These finish first.
  const profile::Summary& summary();
  void print_top(int64_t n = 10);

  /// How many have been recorded.
  int64_t steps() const { return steps_; }

 private:
  void start();
  void begin_step();

  int64_t active_steps_;
  Path path_;
  int64_t warmup_left_;
  std::shared_ptr<Host> host_;
  int64_t steps_ = 0;
  bool is_recording_ = false;
  std::optional<Span> open_step_;
  profile::Summary summary_;
};

inline Trace profile_training(int64_t active_steps = 20, const Path& output_path = "trace.json",
                              int64_t warmup_steps = 0) {
  return {active_steps, output_path, warmup_steps};
}

}  // namespace stoker
