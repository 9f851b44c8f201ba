#pragma once

#include <optional>

namespace stoker::dispatch {

/// What a route made of a call.
struct Verdict {
  const char* reason;  ///< Why it was left to torch; null if Stoker's kernel ran.
};

/// The latest that an `OpTally` has counted on this thread. It is given only once.
std::optional<Verdict> take_verdict();

}  // namespace stoker::dispatch
