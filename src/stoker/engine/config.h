#pragma once

#include <cstdint>
#include <string>

#include "stoker/core/options.h"
#include "stoker/distributed/partition.h"

namespace stoker {

class Optimizer;

/// docs/accelerator.md describes each option.
struct AcceleratorConfig {
  OptionValue dtype;
  bool kernels = true;
  OptionValue compile = "auto";
  std::string compile_mode = "max-autotune";
  int64_t grad_accum_steps = 1;
  std::optional<double> max_grad_norm;
  bool gradient_checkpointing = false;
  OptionValue memory_budget;
  bool split_batch = false;
  std::optional<std::string> scheduler_interval;
  bool deterministic = false;
  bool channels_last = true;
  bool turbo_dataloader = true;
  OptionValue num_workers = -1;
  int64_t prefetch_factor = 4;
  std::optional<bool> tf32;
  bool cudnn_benchmark = true;
  OptionValue distributed = "auto";
  OptionValue mesh;
  OptionValue partition_rules;
  bool fused_optimizer = true;
  bool verbose = true;
  std::optional<std::string> spill_dir;
  OptionValue shard_data = "auto";
  double distributed_timeout = 600;

  static const OptionTable<AcceleratorConfig>& options();
  void check_together() const;

  /// Throws c10::ValueError for a value that is invalid.
  void validate() const;

  /// The norm at which this optimizer's gradients are clipped, or 0.
  double clipping_for(const Optimizer& optimizer) const;

  /// One of a single rank, unless this process is to work with others.
  distributed::Mesh mesh_of_job() const;
  std::vector<distributed::PartitionRule> rules() const;
};

}  // namespace stoker
