#include "stoker/allocator/pool.h"
#include "stoker/profiling.h"

namespace stoker {

PoolStats pool_stats() {
  const auto [live, peak, held] = allocator::pool::stats();
  return {live, peak, held};
}

void reset_pool_peak() { allocator::pool::reset_peak(); }

}  // namespace stoker
