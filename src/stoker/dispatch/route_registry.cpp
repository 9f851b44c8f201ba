#include "stoker/dispatch/route_registry.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <mutex>
#include <utility>

namespace stoker::dispatch {
namespace {

struct ListedRoute {
  std::string_view op;
  void (*install)();
};

std::vector<ListedRoute>& routes() {
  static std::vector<ListedRoute> listed;
  return listed;
}

thread_local std::optional<RouteOutcome> latest_outcome;

}  // namespace

std::optional<RouteOutcome> take_route_outcome() {
  return std::exchange(latest_outcome, std::nullopt);
}

int add_route(std::string_view op, void (*install)()) {
  TORCH_INTERNAL_ASSERT(routes().size() < OpTally::kMaxRoutes);
  routes().push_back({op.substr(op.rfind(':') + 1), install});
  return static_cast<int>(routes().size()) - 1;
}

void install_routes() {
  static std::once_flag once;
  std::call_once(once, [] {
    for (const ListedRoute& route : routes()) route.install();
  });
}

void OpTally::count_taken(int route) {
  latest_outcome = RouteOutcome{nullptr};
  counts_[route].taken.fetch_add(1, std::memory_order_relaxed);
}

void OpTally::count_declined(int route, const char* reason) {
  latest_outcome = RouteOutcome{reason};
  counts_[route].reason.store(reason, std::memory_order_relaxed);
  counts_[route].declined.fetch_add(1, std::memory_order_relaxed);
}

std::vector<OpUse> OpTally::uses() const {
  std::vector<OpUse> uses;
  for (size_t route = 0; route < routes().size(); ++route) {
    const Counts& counts = counts_[route];
    if (counts.taken == 0 && counts.declined == 0) continue;
    const char* reason = counts.reason;
    // An op may have several routes.
    auto use = std::ranges::find(uses, routes()[route].op, &OpUse::op);
    if (use == uses.end()) use = uses.insert(use, {std::string(routes()[route].op)});
    use->taken += counts.taken;
    use->declined += counts.declined;
    if (reason) use->reason = reason;
  }
  std::ranges::sort(uses, {}, &OpUse::op);
  return uses;
}

}  // namespace stoker::dispatch
