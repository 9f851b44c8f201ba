#include "stoker/runtime/work_counts.h"

#include <array>
#include <atomic>
#include <cstddef>

namespace stoker::runtime {
namespace {

std::array<std::atomic<double>, 5> work_counts;

}  // namespace

void count_work(Work work, double amount) { work_counts[static_cast<size_t>(work)] += amount; }

double counted_work(Work work) { return work_counts[static_cast<size_t>(work)]; }

}  // namespace stoker::runtime
