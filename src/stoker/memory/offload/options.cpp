#include "stoker/memory/offload/options.h"

#include "stoker/hardware/device.h"
#include "stoker/hardware/memory_profile.h"
#include "stoker/memory/gauge.h"
#include "stoker/memory/plan/budget.h"

namespace stoker::memory {

Tiers::Tiers(const OffloadOptions& options, double default_percent) {
  const c10::Device device = choose_device(options.device);
  const double percent = options.max_vram_percent.value_or(default_percent);
  TORCH_CHECK_VALUE(percent > 0 && percent <= 100,
                    "max_vram_percent must be above 0 and at most 100, but got ", percent);
  TORCH_CHECK_VALUE(!device.is_cpu() || options.ram_budget == OptionValue(),
                    "ram_budget is for a GPU's second tier; on the CPU, set budget");
  prepare_to_count(device);
  const std::optional<int64_t> budget = budget_bytes("budget", options.budget, device);
  whole_bytes = budget.value_or(memory_of(device).total_bytes);
  limit_bytes =
      budget.value_or(static_cast<int64_t>(static_cast<double>(whole_bytes) * percent / 100));
  slow = std::make_shared<OffloadStore>(
      device, OffloadStore::Options{options.spill_dir, options.pin_memory,
                                    budget_bytes("ram_budget", options.ram_budget, c10::kCPU)});
}

}  // namespace stoker::memory
