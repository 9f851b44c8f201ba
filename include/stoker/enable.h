#pragma once

// Stoker's speed for a program that keeps its own loop.

#include <memory>

#include "stoker/report.h"

namespace stoker {

/// While one lives, every thread of the process has Stoker's CPU kernels. The program keeps its own
/// precision, clipping, schedule and loop. The memory pool stays for good.
class [[nodiscard]] Enabled {
 public:
  /// The same as `enable()`.
  Enabled();

  /// @cond internal
  ~Enabled();
  Enabled(Enabled&&) noexcept;
  Enabled& operator=(Enabled&&) noexcept;
  /// @endcond

  /// Ends it early. The kernels stay on until every other Enabled has ended too.
  void disable();

  /// What has run on Stoker's kernels since this was made, and what was left to torch.
  Report report() const;

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

/// Gives a program that keeps its own loop Stoker's kernels, for as long as the result lives.
///
///     const auto enabled = stoker::enable();
///
/// Throws c10::ValueError if STOKER_CPU names an instruction set that the CPU lacks.
inline Enabled enable() { return {}; }

}  // namespace stoker
