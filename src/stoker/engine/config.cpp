#include "stoker/engine/config.h"

#include <ATen/Context.h>
#include <c10/util/env.h>

#include <algorithm>

#include "stoker/dispatch/route_registry.h"
#include "stoker/distributed/comm/world.h"
#include "stoker/memory/plan/budget.h"
#include "stoker/optim/optimizer.h"
#include "stoker/precision.h"
#include "stoker/runtime/cuda.h"

namespace stoker {
namespace {

using Config = AcceleratorConfig;

Requirement workers_or_auto() {
  return {"'auto', or a whole number that is -1 or more", [](const OptionValue& value) {
            const auto* count = std::get_if<int64_t>(&value);
            return count ? *count >= -1 : value == OptionValue("auto");
          }};
}

}  // namespace

const OptionTable<Config>& Config::options() {
  static const OptionTable<Config> table{
      {"dtype", &Config::dtype},
      {"kernels", &Config::kernels},
      {"compile", &Config::compile, one_of({"auto", true, false})},
      {"compile_mode", &Config::compile_mode},
      {"grad_accum_steps", &Config::grad_accum_steps, at_least(1)},
      {"max_grad_norm", &Config::max_grad_norm, at_least(0)},
      {"gradient_checkpointing", &Config::gradient_checkpointing},
      {"memory_budget", &Config::memory_budget},
      {"split_batch", &Config::split_batch},
      {"scheduler_interval", &Config::scheduler_interval, one_of({"update", "epoch", {}})},
      {"deterministic", &Config::deterministic},
      {"channels_last", &Config::channels_last},
      {"turbo_dataloader", &Config::turbo_dataloader},
      {"num_workers", &Config::num_workers, workers_or_auto()},
      {"prefetch_factor", &Config::prefetch_factor, at_least(1)},
      {"tf32", &Config::tf32},
      {"cudnn_benchmark", &Config::cudnn_benchmark},
      {"distributed", &Config::distributed, one_of({"auto", true, false})},
      {"mesh", &Config::mesh},
      {"partition_rules", &Config::partition_rules},
      {"fused_optimizer", &Config::fused_optimizer},
      {"verbose", &Config::verbose},
      {"spill_dir", &Config::spill_dir},
      {"shard_data", &Config::shard_data, one_of({"auto", true, false})},
      {"distributed_timeout", &Config::distributed_timeout, between(1, 1'000'000)},
  };
  return table;
}

void Config::check_together() const {
  Precision::check(dtype);
  memory::check_budget("memory_budget", memory_budget);
  TORCH_CHECK_TYPE(mesh == OptionValue() || std::holds_alternative<std::string>(mesh),
                   "mesh must be a Mesh or text such as 'dp:2,tp:2', but got ", to_text(mesh));
  engine::partition_rules_of(*this);
}

void Config::validate() const {
  options().validate(*this);
  TORCH_CHECK_VALUE(turbo_dataloader || (num_workers == Config().num_workers &&
                                         prefetch_factor == Config().prefetch_factor),
                    "num_workers and prefetch_factor need turbo_dataloader; turn that on, or set "
                    "them on the loader itself");
}

namespace engine {
namespace {

/// Each of these must see a model's ops one by one, and compiled code hides them.
std::optional<std::string> obstacle_in(const AcceleratorConfig& config,
                                       const Precision& precision) {
  if (has_budget(config)) return "a memory_budget cannot plan for compiled code";
  if (precision.fp8) return "an FP8 dtype does not reach compiled code";
  const distributed::Mesh mesh = mesh_of_job(config);
  if (mesh.size(distributed::Axis::dp) == mesh.ranks()) return std::nullopt;
  return "the mesh '" + mesh.text() + "' cannot split compiled code";
}

}  // namespace

double clip_norm_for(const Config& config, const Optimizer& optimizer) {
  // Any other's step would shrink with the gradient, and its training stall.
  return config.max_grad_norm.value_or(optimizer.normalises_step() ? 1 : 0);
}

distributed::Mesh mesh_of_job(const Config& config) {
  const int64_t ranks = config.distributed == OptionValue(false) ? 1 : distributed::world_size();
  TORCH_CHECK_VALUE(
      config.distributed != OptionValue(true) || ranks > 1 || c10::utils::has_env("RANK"),
      "distributed=True, but RANK is not set; start the program with torchrun or "
      "srun, or leave it at 'auto'");
  const auto* text = std::get_if<std::string>(&config.mesh);
  auto found = distributed::Mesh::parse(text ? *text : "dp:-1", ranks);
  TORCH_CHECK_VALUE(!has_budget(config) || found.size(distributed::Axis::dp) == ranks,
                    "memory_budget cannot plan for the mesh '", found.text(),
                    "'; use gradient_checkpointing there, or a mesh that has only 'dp'");
  return found;
}

std::vector<distributed::PartitionRule> partition_rules_of(const Config& config) {
  const OptionValue& partition_rules = config.partition_rules;
  std::vector<distributed::PartitionRule> parsed;
  if (const auto* one = std::get_if<std::string>(&partition_rules)) {
    parsed.push_back(distributed::PartitionRule::parse(*one));
  } else if (const auto* texts = std::get_if<std::vector<std::string>>(&partition_rules)) {
    std::ranges::transform(*texts, std::back_inserter(parsed), &distributed::PartitionRule::parse);
  } else {
    TORCH_CHECK_TYPE(partition_rules == OptionValue(),
                     "partition_rules must be a list of rules, but got ", to_text(partition_rules));
  }
  return parsed;
}

dispatch::ScopeSettings scope_settings_for(const AcceleratorConfig& config,
                                           const Precision& precision, at::Device device) {
  return {.kernels = config.kernels && device.is_cpu(),
          .cuda_kernels = config.kernels && !runtime::why_no_cuda_kernels(device),
          .channels_last =
              config.channels_last && (device.is_cpu() || runtime::cuda_capability(device)),
          .device = device.type(),
          .autocast = precision.autocast,
          .fp8 = precision.fp8,
          .tally = std::make_shared<dispatch::OpTally>(),
          .recomputed_blocks =
              config.gradient_checkpointing ? std::make_shared<std::atomic<int64_t>>() : nullptr};
}

dispatch::GpuSettings gpu_settings_for(const AcceleratorConfig& config) {
  // cuDNN's trials take whatever memory is free.
  const bool may_tune = !config.deterministic && !has_budget(config);
  std::optional<bool> tf32 = config.tf32;
  if (!tf32 && Precision::asks_for_speed(config.dtype)) tf32 = true;
  return {tf32, may_tune ? config.cudnn_benchmark : false, config.deterministic};
}

bool rounds_to_tf32(const AcceleratorConfig& config, const Model& model) {
  if (const std::optional<bool> tf32 = gpu_settings_for(config).tf32) return *tf32;
  const auto is_filter = [](const auto& named) { return named.second.dim() > 2; };
  return dispatch::has_tf32_matmuls() ||
         (dispatch::has_tf32_convolutions() && std::ranges::any_of(model.parameters(), is_filter));
}

dispatch::AppliedGpuSettings apply_gpu_settings(const AcceleratorConfig& config,
                                                at::Device device) {
  const dispatch::GpuSettings settings = gpu_settings_for(config);
  return dispatch::AppliedGpuSettings(device.is_cpu() ? nullptr : &settings);
}

std::optional<std::string> why_runs_differ(const AcceleratorConfig& config, at::Device device) {
  if (device.is_cpu() || config.deterministic || at::globalContext().deterministicAlgorithms())
    return std::nullopt;
  return "on a GPU, some of torch's kernels sum in another order in each run; to resume bit for "
         "bit, train with deterministic=True";
}

Compilation Compilation::choose(const AcceleratorConfig& config, const Precision& precision,
                                at::Device device,
                                const std::optional<std::string>& hosts_obstacle) {
  const bool is_demanded = config.compile == OptionValue(true);
  const bool names_mode = config.compile_mode != AcceleratorConfig().compile_mode;
  const std::string unused = names_mode ? ", so compile_mode is not used" : "";
  const bool is_implied = config.compile == OptionValue("auto") && names_mode && !device.is_cpu();
  if (!is_demanded && !is_implied) return {false, "off" + unused};
  const std::optional<std::string> obstacle =
      hosts_obstacle ? hosts_obstacle : obstacle_in(config, precision);
  if (!obstacle) return {true, "on"};
  TORCH_CHECK_VALUE(!is_demanded, "compile=True cannot be used, since ", *obstacle,
                    "; leave compile at 'auto'");
  return {false, "off (" + *obstacle + ")" + unused};
}

}  // namespace engine
}  // namespace stoker
