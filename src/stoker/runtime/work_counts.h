#pragma once

#include <array>
#include <atomic>

#include "stoker/report.h"

namespace stoker::runtime {

using profile::Work;

inline std::array<std::atomic<double>, 5> work_counts;

/// Adds to the count that the report gives. Call it outside parallel loops.
inline void count_work(Work work, double amount) {
  work_counts[static_cast<size_t>(work)] += amount;
}

/// The count so far, in the whole process.
inline double counted_work(Work work) { return work_counts[static_cast<size_t>(work)]; }

}  // namespace stoker::runtime
