#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "stoker/report.h"

namespace stoker::dispatch {

/// Lists a route, to be registered with torch's dispatcher by `install`. Returns its number.
int add_route(std::string_view op, void (*install)());

/// Registers every route, once. Until the first scope calls this, torch is untouched.
void install_routes();

/// Counts the calls of each route. Thread-safe.
class OpTally {
 public:
  static constexpr int kMaxRoutes = 96;

  void count_taken(int route);
  /// `reason` must be a string literal.
  void count_declined(int route, const char* reason);

  /// The ops that were called at all, by name.
  std::vector<OpUse> uses() const;

 private:
  struct Counts {
    std::atomic<int64_t> taken;
    std::atomic<int64_t> declined;
    std::atomic<const char*> reason;
  };

  std::array<Counts, kMaxRoutes> counts_{};
};

/// Whether a route took a call.
struct RouteOutcome {
  const char* reason;  ///< Why it was left to torch; null if Stoker's kernel ran.
};

/// The latest that an `OpTally` has counted on this thread. It is given only once.
std::optional<RouteOutcome> take_route_outcome();

}  // namespace stoker::dispatch
