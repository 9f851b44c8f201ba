#include "stoker/train/config.h"

#include <c10/util/env.h>

#include "stoker/memory/budget.h"
#include "stoker/precision/precision.h"

namespace stoker {
namespace {

using Config = AcceleratorConfig;

/// Refuses `name` unless it has its default, since nothing would act on it.
void require_default(const Config& config, std::string_view name, std::string_view feature) {
  const auto& option = Config::options().find(name);
  const OptionValue unset = option.get({});
  TORCH_CHECK_VALUE(option.get(config) == unset, name, "=", to_text(option.get(config)), " needs ",
                    feature, ", which this version of Stoker lacks; leave it at ", to_text(unset));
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
      {"scheduler_interval", &Config::scheduler_interval, one_of({"update", "epoch"})},
      {"deterministic", &Config::deterministic},
      {"channels_last", &Config::channels_last},
      {"turbo_dataloader", &Config::turbo_dataloader},
      {"num_workers", &Config::num_workers, at_least(-1)},
      {"prefetch_factor", &Config::prefetch_factor, at_least(1)},
      {"tf32", &Config::tf32},
      {"cudnn_benchmark", &Config::cudnn_benchmark},
      {"distributed", &Config::distributed, one_of({"auto", true, false})},
      {"mesh", &Config::mesh},
      {"partition_rules", &Config::partition_rules},
      {"fused_optimizer", &Config::fused_optimizer},
      {"verbose", &Config::verbose},
      {"spill_dir", &Config::spill_dir},
  };
  return table;
}

void Config::check_together() const {
  Precision::check(dtype);
  memory::check_budget("memory_budget", memory_budget);
}

void Config::validate() const {
  options().validate(*this);
  TORCH_CHECK_VALUE(turbo_dataloader || (num_workers == Config().num_workers &&
                                         prefetch_factor == Config().prefetch_factor),
                    "num_workers and prefetch_factor need turbo_dataloader; turn that on, or set "
                    "them on the loader itself");
  if (compile != OptionValue(false)) require_default(*this, "compile", "torch.compile support");
  require_default(*this, "compile_mode", "torch.compile support");
  require_default(*this, "mesh", "distributed training");
  require_default(*this, "partition_rules", "distributed training");
  if (distributed == OptionValue(false)) return;
  require_default(*this, "distributed", "distributed training");
  const std::string world = c10::utils::get_env("WORLD_SIZE").value_or("1");
  TORCH_CHECK_VALUE(!c10::utils::has_env("RANK") || world == "1", "this process is one of ", world,
                    " (RANK is set), but this version of Stoker does not share gradients between "
                    "processes; pass distributed=False if each is to train by itself");
}

}  // namespace stoker
