// How an Accelerator describes itself.

#include <c10/util/StringUtil.h>

#include "stoker/allocator/pool.h"
#include "stoker/core/text.h"
#include "stoker/dispatch/route_registry.h"
#include "stoker/distributed/parallel.h"
#include "stoker/engine/accelerator.h"
#include "stoker/engine/budget_keeper.h"
#include "stoker/engine/info.h"
#include "stoker/engine/pass_settings.h"
#include "stoker/engine/update_tracker.h"
#include "stoker/precision/policy.h"
#include "stoker/profile/stopwatch.h"
#include "stoker/runtime/kernel_choice.h"

namespace stoker {
namespace {

std::string pool_state() {
  if (!allocator::pool::is_installed()) return "off (the program has its own CPU allocator)";
  if (!allocator::pool::keeps_pages()) return "off (STOKER_POOL=0)";
  const allocator::pool::Stats stats = allocator::pool::stats();
  return "on; tensors peaked at " + format_bytes(static_cast<double>(stats.peak_bytes));
}

std::string switches_of(const dispatch::GpuSettings& settings) {
  const auto state = [](bool is_on) { return is_on ? "on" : "off"; };
  return c10::str("tf32 ", settings.tf32 ? state(*settings.tf32) : "as torch has it",
                  ", cudnn_benchmark ", state(settings.cudnn_benchmark), ", deterministic ",
                  state(settings.deterministic));
}

}  // namespace

Report Accelerator::report() const {
  Report report{.ops = scope_settings_->tally->uses(), .timing = stopwatch_->timing()};
  const auto add = [&](const char* name, const auto&... parts) {
    report.features.push_back({name, c10::str(parts...)});
  };
  const UpdateTracker::Counts& counts = tracker_->counts();

  add("device", device_);
  add("precision", precision_.description,
      precision_.faster ? " (dtype='auto' would take " + dtype_name(*precision_.faster) +
                              ", which is faster here)"
                        : "");
  add("kernels", config_.kernels ? kernels_on(device_) : "off");
  add("optimizer", optimizer_->name(), ", ",
      update_method_.empty() ? "not stepped yet" : update_method_);
  if (parallel_) {
    add("mesh", parallel_->describe());
  } else if (!config_.rules().empty()) {
    add("mesh", "one process, so partition_rules are not used");
  }
  add("compile", compilation_.state);
  if (const DynamicLossScale* scale = tracker_->loss_scale())
    add("loss scale", scale->loss_scale());
  add("updates", counts.updates, " made, ", counts.skipped, " skipped",
      counts.skipped > 0 ? " (last for the gradient of " + counts.last_not_finite + ")" : "");
  add("accumulation", config_.grad_accum_steps, " per update");
  const double max_norm = config_.clipping_for(*optimizer_);
  add("clipping", max_norm > 0 ? c10::str("at norm ", max_norm) : "off");
  if (const EMA* ema = attachments_.ema) {
    add("ema", "decay ", ema->decay(), ema->warmup() ? ", after a warm-up" : "");
  }
  if (const SchedulerRef& scheduler = attachments_.scheduler) {
    add("scheduler", scheduler->follows_metric()
                         ? "needs a metric, so a Trainer steps it, or else you do"
                         : "stepped each " + config_.scheduler_interval.value_or("update"));
  }
  if (cursor_.batches()) add("loader", cursor_.describe());
  if (const auto& blocks = scope_settings_->recomputed_blocks)
    add("recomputation", blocks->load(), " calls of blocks",
        compilation_.is_on ? ", beside those in compiled code" : "");
  if (keeper_) {
    keeper_->describe(report);
  } else if (config_.split_batch || config_.spill_dir) {
    add("memory budget", "none, so split_batch and spill_dir are not used");
  }
  add("channels_last", !config_.channels_last           ? "off"
                       : scope_settings_->channels_last ? "on"
                       : compilation_.is_on             ? "left to torch.compile"
                                                        : "off (not for this device)");
  add("memory pool", pool_state());
  if (!device_.is_cpu()) add("gpu settings", switches_of(gpu_settings_for(config_)));
  for (const std::string& failure : runtime::failed_checks()) add("failed check", failure);
  return report;
}

}  // namespace stoker
