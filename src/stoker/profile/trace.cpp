#include <c10/util/ScopeExit.h>
#include <unistd.h>

#include <limits>
#include <optional>
#include <unordered_set>

#include "stoker/core/errors.h"
#include "stoker/core/options.h"
#include "stoker/core/span.h"
#include "stoker/dispatch/profiler.h"
#include "stoker/hardware/device.h"
#include "stoker/io/file.h"
#include "stoker/profile/summary.h"
#include "stoker/profiling.h"

namespace stoker {
namespace {

std::string step_name(int64_t number) { return c10::str(profile::Summary::kStepPrefix, number); }

void check_no_profiler() {
  TORCH_CHECK(!dispatch::is_profiler_running(),
              "another profiler is running on this thread; stop it before profile_training");
}

/// Without the `unfinished` step and all that came in it.
std::vector<dispatch::TraceEvent> finished_events(std::vector<dispatch::TraceEvent> events,
                                                  const std::string& unfinished) {
  std::unordered_set<std::string> on_host;
  int64_t end_ns = std::numeric_limits<int64_t>::max();
  for (const dispatch::TraceEvent& event : events) {
    if (event.is_on_gpu) continue;
    on_host.insert(event.name);
    if (event.name == unfinished) end_ns = event.start_ns;
  }
  // The profiler shows each of the host's spans on the GPU too.
  std::erase_if(events, [&](const dispatch::TraceEvent& event) {
    return event.is_on_gpu ? on_host.contains(event.name) : event.start_ns >= end_ns;
  });
  return events;
}

/// A span cannot be withdrawn once it is open, so the step that never ended is renamed.
void write_trace(const Path& draft, const Path& path, const std::string& unfinished) {
  std::string text = io::read_file(draft, std::numeric_limits<int64_t>::max());
  const std::string quoted = '"' + unfinished + '"';
  for (size_t at = text.find(quoted); at != std::string::npos; at = text.find(quoted, at)) {
    text.replace(at, quoted.size(), "\"after the last step\"");
  }
  io::write_atomically(path, text);
}

}  // namespace

struct Trace::Recording {
  std::optional<Span> open_step;  ///< There is one as long as the profiler runs.
  profile::Summary summary;
};

Trace::Trace(int64_t active_steps, const Path& output_path, int64_t warmup_steps,
             std::shared_ptr<Host> host)
    : active_steps_(active_steps),
      warmup_left_(warmup_steps),
      host_(std::move(host)),
      recording_(std::make_unique<Recording>()) {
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
  const c10::Device best = choose_device(std::nullopt);
  synchronize_all();
  dispatch::start_profiler(best.type());
  recording_->open_step.emplace(step_name(steps_).c_str());
}

void Trace::step() {
  if (warmup_left_ > 0) {
    if (--warmup_left_ == 0) start();
    return;
  }
  if (!recording_->open_step) return;
  if (++steps_ >= active_steps_) return finish();
  recording_->open_step.emplace(step_name(steps_).c_str());
}

void Trace::finish() {
  if (std::exchange(warmup_left_, 0) > 0) {
    TORCH_WARN("The loop ended within its warmup_steps, so no trace was written.");
  }
  if (!recording_->open_step) return;
  recording_->open_step.reset();
  synchronize_all();
  const Path draft = c10::str(path_.string(), ".draft-", getpid());
  const auto remove = c10::make_scope_exit([&] {
    std::error_code ignored;
    std::filesystem::remove(draft, ignored);
  });
  const std::string unfinished = step_name(steps_);
  recording_->summary =
      profile::Summary(finished_events(dispatch::stop_profiler(draft), unfinished));
  write_trace(draft, path_, unfinished);
}

std::map<std::string, double> Trace::phases() {
  finish();
  return recording_->summary.phases();
}

void Trace::print_top(int64_t n) {
  at_least(0).check("n", n);
  finish();
  host_->print(recording_->summary.text(n));
}

}  // namespace stoker
