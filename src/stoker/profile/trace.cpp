#include "stoker/profile/trace.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/profiler_kineto.h>
#include <unistd.h>

#include <limits>
#include <unordered_set>

#include "stoker/core/errors.h"
#include "stoker/core/options.h"
#include "stoker/hardware/device.h"

namespace stoker {
namespace {

namespace kineto = torch::autograd::profiler;
using torch::profiler::impl::ActivityType;

std::string step_name(int64_t number) { return c10::str(profile::Summary::kStepPrefix, number); }

void check_no_profiler() {
  TORCH_CHECK(!torch::profiler::impl::profilerEnabled(),
              "another profiler is running on this thread; stop it before profile_training");
}

/// Without the `unfinished` step and all that came in it.
std::vector<profile::Event> events_of(const kineto::ProfilerResult& result,
                                      const std::string& unfinished) {
  std::vector<profile::Event> events;
  std::unordered_set<std::string> on_host;
  int64_t end_ns = std::numeric_limits<int64_t>::max();
  for (const kineto::KinetoEvent& event : result.events()) {
    const bool is_on_gpu = event.deviceType() != c10::kCPU;
    const auto start_ns = static_cast<int64_t>(event.startNs());
    events.push_back({event.name(), is_on_gpu, event.deviceResourceId(), start_ns,
                      static_cast<int64_t>(event.endNs())});
    if (is_on_gpu) continue;
    on_host.insert(event.name());
    if (event.name() == unfinished) end_ns = start_ns;
  }
  // The profiler shows each of the host's spans on the GPU too.
  std::erase_if(events, [&](const profile::Event& event) {
    return event.is_on_gpu ? on_host.contains(event.name) : event.start_ns >= end_ns;
  });
  return events;
}

/// A span cannot be withdrawn once it is open, so the step that never ended is renamed.
void write(kineto::ProfilerResult& result, const Path& path, const std::string& unfinished) {
  const Path draft = c10::str(path.string(), ".draft-", getpid());
  const auto remove = c10::make_scope_exit([&] {
    std::error_code ignored;
    std::filesystem::remove(draft, ignored);
  });
  result.save(draft);
  std::string text = io::read_file(draft, std::numeric_limits<int64_t>::max());
  const std::string quoted = '"' + unfinished + '"';
  for (size_t at = text.find(quoted); at != std::string::npos; at = text.find(quoted, at)) {
    text.replace(at, quoted.size(), "\"after the last step\"");
  }
  io::write_atomically(path, text);
}

}  // namespace

Trace::Trace(int64_t active_steps, const Path& output_path, int64_t warmup_steps,
             std::shared_ptr<Host> host)
    : active_steps_(active_steps), warmup_left_(warmup_steps), host_(std::move(host)) {
  at_least(1).check("active_steps", active_steps);
  at_least(0).check("warmup_steps", warmup_steps);
  TORCH_CHECK_VALUE(output_path.has_filename() && !is_directory(output_path),
                    "output_path must name a file, but is ", io::quoted(output_path));
  check_no_profiler();
  path_ = absolute(output_path);
  io::check_writable(path_);
  if (warmup_steps == 0) start();
}

Trace::~Trace() {
  try {
    finish();
  } catch (const std::exception& error) {
    TORCH_WARN("The trace was not written: ", message_of(error));
  }
}

void Trace::start() {
  check_no_profiler();
  const torch::profiler::impl::ProfilerConfig config(torch::profiler::impl::ProfilerState::KINETO);
  std::set activities{ActivityType::CPU};
  const c10::Device best = choose_device(std::nullopt);
  if (best.is_cuda()) activities.insert(ActivityType::CUDA);
  if (best.is_xpu()) activities.insert(ActivityType::XPU);
  synchronize_all();
  kineto::prepareProfiler(config, activities);
  kineto::enableProfiler(config, activities);
  is_recording_ = true;
  begin_step();
}

void Trace::begin_step() { open_step_.emplace(step_name(steps_).c_str()); }

void Trace::step() {
  if (warmup_left_ > 0) {
    if (--warmup_left_ == 0) start();
    return;
  }
  if (!is_recording_) return;
  open_step_.reset();
  ++steps_ < active_steps_ ? begin_step() : finish();
}

void Trace::finish() {
  if (std::exchange(warmup_left_, 0) > 0) {
    TORCH_WARN("The loop ended within its warmup_steps, so no trace was written.");
  }
  if (!std::exchange(is_recording_, false)) return;
  open_step_.reset();
  synchronize_all();
  const std::unique_ptr<kineto::ProfilerResult> result = kineto::disableProfiler();
  summary_ = profile::Summary(events_of(*result, step_name(steps_)));
  write(*result, path_, step_name(steps_));
}

const profile::Summary& Trace::summary() {
  finish();
  return summary_;
}

void Trace::print_top(int64_t n) {
  at_least(0).check("n", n);
  host_->print(summary().text(n));
}

}  // namespace stoker
