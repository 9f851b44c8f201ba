// The reports of a run and of the machine.

#include "stoker/engine/describe.h"

#include <ATen/Parallel.h>
#include <c10/util/StringUtil.h>
#include <torch/version.h>

#include <algorithm>
#include <fstream>

#include "stoker/allocator/pool.h"
#include "stoker/data.h"
#include "stoker/dispatch/route_registry.h"
#include "stoker/engine/engine.h"
#include "stoker/hardware.h"
#include "stoker/hardware/cpu.h"
#include "stoker/hardware/device.h"
#include "stoker/hardware/gpu.h"
#include "stoker/hardware/limits.h"
#include "stoker/precision.h"
#include "stoker/quant/frozen.h"
#include "stoker/runtime/cuda.h"
#include "stoker/runtime/kernel_choice.h"

namespace stoker {
namespace {

std::string switches_of(const dispatch::GpuSettings& settings) {
  const auto state = [](std::optional<bool> is_on) {
    return !is_on ? "as torch has it" : *is_on ? "on" : "off";
  };
  return c10::str("tf32 ", state(settings.tf32), ", cudnn_benchmark ",
                  state(settings.cudnn_benchmark), ", deterministic ",
                  state(settings.deterministic));
}

std::string processor_name() {
  std::ifstream facts("/proc/cpuinfo");
  for (std::string line; std::getline(facts, line);) {
    const size_t colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) return line.substr(colon + 2);
  }
  return "unnamed";
}

const char* auto_precision(at::Device device) {
  if (device.is_cuda()) return "bf16 from Ampere on, else fp16";
  return device.is_cpu() && has_bf16(runtime::tile_isa()) ? "bf16 for large models, else fp32"
                                                          : "fp32";
}

bool has_quantised_layers(const Model& model) {
  return std::ranges::any_of(model.buffers(), [](const auto& named) {
    return quant::holds_codes(named.first, named.second);
  });
}

}  // namespace

std::string engine::kernels_on(c10::Device device) {
  if (device.is_cpu()) {
    const auto refusal = runtime::is_isa_pinned() ? std::nullopt : amx_refusal();
    return name_of(runtime::tile_isa()) +
           (refusal ? " (this process was refused AMX: " + *refusal + ")" : "");
  }
  const std::optional<std::string> obstacle = runtime::why_no_cuda_kernels(device);
  return obstacle ? "torch's own (" + *obstacle + ")" : "CUDA";
}

std::string engine::pool_state() {
  if (!allocator::pool::is_installed()) return "off (the program has its own CPU allocator)";
  if (!allocator::pool::keeps_pages()) return "off (STOKER_POOL=0)";
  const allocator::pool::Stats stats = allocator::pool::stats();
  return "on; tensors peaked at " + format_bytes(static_cast<double>(stats.peak_bytes));
}

Report engine::describe(Engine& engine) {
  const Context& context = engine.context;
  const AcceleratorConfig& config = context.config;
  const Precision& precision = context.precision;
  const std::string& method = engine.updater.method();
  Report report{.ops = context.scope->tally->uses(), .timing = context.stopwatch->timing()};
  const auto add = [&](const char* name, const auto&... parts) {
    report.features.push_back({name, c10::str(parts...)});
  };
  const UpdateTracker::Counts& counts = engine.tracker.counts();

  add("device", context.device);
  add("precision", precision.description,
      precision.fp8 && has_quantised_layers(*context.model) ? "; quantised layers do not use FP8"
                                                            : "",
      precision.faster
          ? " (dtype='auto' would take " + dtype_name(*precision.faster) + ", which is faster here)"
          : "");
  add("kernels", config.kernels ? kernels_on(context.device) : "off");
  add("optimizer", context.optimizer->name(), ", ", method.empty() ? "not stepped yet" : method);
  if (const std::optional<std::string> mesh = engine.strategy->describe()) {
    add("mesh", *mesh);
  } else if (!partition_rules_of(config).empty()) {
    add("mesh", "one process, so partition_rules are not used");
  }
  add("compile", context.compilation.state);
  if (const DynamicLossScale* scale = engine.tracker.loss_scale())
    add("loss scale", scale->loss_scale());
  add("updates", counts.updates, " made, ", counts.skipped, " skipped",
      counts.skipped > 0 ? " (last for the gradient of " + counts.last_not_finite + ")" : "");
  add("accumulation", config.grad_accum_steps, " per update");
  const double max_norm = clip_norm_for(config, *context.optimizer);
  add("clipping", max_norm > 0 ? c10::str("at norm ", max_norm) : "off");
  if (const EMA* ema = context.attachments.ema) {
    add("ema", "decay ", ema->decay(), ema->warmup() ? ", after a warm-up" : "");
  }
  if (const SchedulerRef& scheduler = context.attachments.scheduler) {
    add("scheduler", scheduler->follows_metric()
                         ? "needs a metric, so a Trainer steps it, or else you do"
                         : "stepped each " + config.scheduler_interval.value_or("update"));
  }
  if (engine.cursor.batches()) add("loader", engine.cursor.describe());
  if (const auto& blocks = context.scope->recomputed_blocks)
    add("recomputation", blocks->load(), " calls of blocks",
        context.compilation.is_on ? ", beside those in compiled code" : "");
  engine.executor->describe(report);
  add("channels_last", !config.channels_last          ? "off"
                       : context.scope->channels_last ? "on"
                       : context.compilation.is_on    ? "left to torch.compile"
                                                      : "off (not for this device)");
  add("memory pool", pool_state());
  if (!context.device.is_cpu()) {
    add("gpu settings", switches_of(gpu_settings_for(config)));
    add("resuming", why_runs_differ(config, context.device).value_or("bit for bit"));
  }
  for (const std::string& failure : runtime::failed_checks()) add("failed check", failure);
  return report;
}

Report system_info() {
  Report report;
  const auto add = [&](const char* name, const auto&... parts) {
    report.features.push_back({name, c10::str(parts...)});
  };
  const at::Device device = choose_device(std::nullopt);
  add("built for torch", TORCH_VERSION);
  add("processor", processor_name());
  add("cores", usable_cores(), " usable; torch uses ", at::get_num_threads(), " threads");
  const DeviceMemory ram = memory_of(at::kCPU);
  add("memory", format_bytes(static_cast<double>(ram.total_bytes)), ", of which ",
      format_bytes(static_cast<double>(ram.free_bytes)), " available");
  for (int index = 0; index < gpu_count(); ++index) {
    std::string stats;
    for (const char letter : get_gpu_stats(index))
      stats += letter == '\n' ? std::string("; ") : std::string(1, letter);
    add("gpu", stats);
  }
  add("device", device);
  add("kernels", engine::kernels_on(device));
  add("precision", auto_precision(device));
  add("loader workers",
      data::Settings{.num_workers = data::Settings::kAutoWorkers, .device = device}.workers(0),
      " with num_workers='auto', unless the loader has its own");
  return report;
}

}  // namespace stoker
