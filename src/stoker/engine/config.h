#pragma once

// What follows from an AcceleratorConfig.

#include "stoker/accelerator.h"
#include "stoker/dispatch/gpu_settings.h"
#include "stoker/dispatch/scope.h"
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

dispatch::ScopeSettings scope_settings_for(const AcceleratorConfig& config,
                                           const Precision& precision, at::Device device);

dispatch::GpuSettings gpu_settings_for(const AcceleratorConfig& config);

/// Whether a GPU that can would round this model's fp32 arithmetic.
bool rounds_to_tf32(const AcceleratorConfig& config, const Model& model);

/// Changes nothing on the CPU.
dispatch::AppliedGpuSettings apply_gpu_settings(const AcceleratorConfig& config, at::Device device);

/// Why a resumed run may differ from the unbroken one by rounding, with the remedy, if it may.
std::optional<std::string> why_runs_differ(const AcceleratorConfig& config, at::Device device);

/// Whether the host is to run forward functions under torch.compile.
struct Compilation {
  /// `hosts_obstacle` is why the host cannot, if it cannot. Throws c10::ValueError, naming the
  /// clash, if `compile` is true and cannot be had.
  static Compilation choose(const AcceleratorConfig& config, const Precision& precision,
                            at::Device device, const std::optional<std::string>& hosts_obstacle);

  bool is_on = false;
  std::string state;  ///< For the report.
};

}  // namespace stoker::engine
