#pragma once

#include "stoker/trainer.h"

namespace stoker::trainer {

/// "min" or "max": the config's `mode`, or else the way in which a metric of the monitored name
/// improves. Throws c10::ValueError if the name does not tell, or if `scheduler` disagrees.
std::string direction_of(const TrainerConfig& config, const SchedulerRef& scheduler);

}  // namespace stoker::trainer
