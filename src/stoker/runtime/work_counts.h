#pragma once

#include "stoker/report.h"

namespace stoker::runtime {

using profile::Work;

/// Adds to the count that the report gives. Call it outside parallel loops.
void count_work(Work work, double amount);

/// The count so far, in the whole process.
double counted_work(Work work);

}  // namespace stoker::runtime
