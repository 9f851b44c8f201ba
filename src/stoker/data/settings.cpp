#include "stoker/data/settings.h"

#include <ATen/Parallel.h>

#include <algorithm>

#include "stoker/hardware/limits.h"

namespace stoker::data {

int64_t Settings::cores() const { return std::max<int64_t>(usable_cores() / processes, 1); }

int64_t Settings::workers(int64_t asked) const {
  if (!turbo || num_workers == kOwnWorkers) return asked;
  if (num_workers >= 0) return std::min(num_workers, cores());
  if (asked > 0) return std::min(asked, cores());
  const int64_t busy = device.is_cpu() ? at::get_num_threads() : 1;
  return std::clamp<int64_t>(cores() - busy, 0, kMostAddedWorkers);
}

}  // namespace stoker::data
