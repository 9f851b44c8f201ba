#include "stoker/dispatch/profiler.h"

#include <torch/csrc/autograd/profiler_kineto.h>

namespace stoker::dispatch {

namespace kineto = torch::autograd::profiler;

bool is_profiler_running() { return torch::profiler::impl::profilerEnabled(); }

void start_profiler(c10::DeviceType gpu) {
  using torch::profiler::impl::ActivityType;
  const torch::profiler::impl::ProfilerConfig config(torch::profiler::impl::ProfilerState::KINETO);
  std::set activities{ActivityType::CPU};
  if (gpu == c10::kCUDA) activities.insert(ActivityType::CUDA);
  if (gpu == c10::kXPU) activities.insert(ActivityType::XPU);
  kineto::prepareProfiler(config, activities);
  kineto::enableProfiler(config, activities);
}

std::vector<TraceEvent> stop_profiler(const std::filesystem::path& file) {
  const std::unique_ptr<kineto::ProfilerResult> result = kineto::disableProfiler();
  std::vector<TraceEvent> events;
  for (const kineto::KinetoEvent& event : result->events()) {
    events.push_back({event.name(), event.deviceType() != c10::kCPU, event.deviceResourceId(),
                      static_cast<int64_t>(event.startNs()), static_cast<int64_t>(event.endNs())});
  }
  result->save(file);
  return events;
}

}  // namespace stoker::dispatch
