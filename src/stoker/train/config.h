#pragma once

#include <cstdint>
#include <string>

#include "stoker/core/options.h"
#include "stoker/distributed/partition.h"

namespace stoker {

/// docs/accelerator.md describes each option.
struct AcceleratorConfig {
  OptionValue dtype = "auto";
  bool kernels = true;
  OptionValue compile = "auto";
  std::string compile_mode = "max-autotune";
  int64_t grad_accum_steps = 1;
  double max_grad_norm = 1.0;
  bool gradient_checkpointing = false;
  OptionValue memory_budget;
  bool split_batch = false;
  std::string scheduler_interval = "update";
  bool deterministic = false;
  bool channels_last = true;
  bool turbo_dataloader = true;
  int64_t num_workers = -1;
  int64_t prefetch_factor = 4;
  bool tf32 = true;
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

  /// One of a single rank, unless this process is to work with others.
  distributed::Mesh mesh_of_job() const;
  std::vector<distributed::PartitionRule> rules() const;
};

}  // namespace stoker
