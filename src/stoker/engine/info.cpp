#include <ATen/Parallel.h>
#include <torch/version.h>

#include <fstream>

#include "stoker/core/text.h"
#include "stoker/data.h"
#include "stoker/engine/describe.h"
#include "stoker/hardware.h"
#include "stoker/hardware/device.h"
#include "stoker/hardware/gpu.h"
#include "stoker/hardware/limits.h"
#include "stoker/runtime/kernel_choice.h"

namespace stoker {
namespace {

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

}  // namespace

Report system_info() {
  Report report;
  const auto add = [&](const char* name, const auto&... parts) {
    report.features.push_back({name, c10::str(parts...)});
  };
  const at::Device device = choose_device(std::nullopt);
  add("torch", TORCH_VERSION);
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
