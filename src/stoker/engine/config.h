#pragma once

// What follows from an AcceleratorConfig.

#include "stoker/accelerator.h"
#include "stoker/distributed/partition.h"

namespace stoker::engine {

inline bool has_budget(const AcceleratorConfig& config) {
  return config.memory_budget != OptionValue();
}

/// The norm at which this optimizer's gradients are clipped, or 0.
double clip_norm_for(const AcceleratorConfig& config, const Optimizer& optimizer);

/// One of a single rank, unless this process is to work with others.
distributed::Mesh mesh_of_job(const AcceleratorConfig& config);

std::vector<distributed::PartitionRule> partition_rules_of(const AcceleratorConfig& config);

}  // namespace stoker::engine
