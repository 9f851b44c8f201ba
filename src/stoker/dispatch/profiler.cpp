#include "stoker/dispatch/profiler.h"

#include <ATen/record_function.h>
#include <torch/csrc/autograd/profiler_kineto.h>

#include <chrono>
#include <mutex>
#include <optional>
#include <string_view>
#include <vector>

#include "stoker/dispatch/route_registry.h"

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

void OpTimes::add(const OpTimes& others) {
  kernel_seconds += others.kernel_seconds;
  for (const auto& [op, time] : others.torch_ops) {
    profile::OpTime& total = torch_ops[op];
    total = {op, total.seconds + time.seconds, total.calls + time.calls,
             time.reason.empty() ? total.reason : time.reason};
  }
}

/// Whose arithmetic an op was is known only at its end. So the calls within an outermost op are
/// kept as a tree, and their time is shared out when that op ends.
class OpRecorder::Recording {
 public:
  static inline thread_local std::weak_ptr<Recording> of_thread;

  static std::unique_ptr<at::ObserverContext> on_start(const at::RecordFunction& function) {
    std::shared_ptr<Recording> recording = of_thread.lock();
    const bool is_kernel = function.scope() == at::RecordScope::USER_SCOPE;
    const std::string_view prefix = is_kernel ? "stoker::kernels::" : "aten::";
    const std::string_view name = function.name();
    if (!recording || !name.starts_with(prefix)) return nullptr;
    recording->open(is_kernel ? "" : name.substr(prefix.size()), is_kernel);
    return std::make_unique<Context>(std::move(recording));
  }

  static void on_end(const at::RecordFunction& /*function*/, at::ObserverContext* context) {
    if (context) static_cast<Context*>(context)->recording->close();
  }

  OpTimes times() const {
    const std::scoped_lock lock(mutex_);
    return times_;
  }

 private:
  using Clock = std::chrono::steady_clock;

  struct Context : at::ObserverContext {
    explicit Context(std::shared_ptr<Recording> recording) : recording(std::move(recording)) {}
    std::shared_ptr<Recording> recording;
  };

  struct Call {
    std::string op;
    std::optional<size_t> caller;
    bool is_stokers = false;
    Clock::time_point start;
    const char* reason = nullptr;  ///< If a route declined it.
    bool leads_to_route = false;
    double own_seconds = 0;
    std::optional<size_t> booked_under;  ///< The op of torch's that it counts as a part of.
  };

  void open(std::string_view op, bool is_kernel) {
    note_outcome();
    calls_.push_back({std::string(op), running_, is_kernel, Clock::now()});
    running_ = calls_.size() - 1;
  }

  void close() {
    if (!running_) return;
    Call& call = calls_[*running_];
    const double seconds = std::chrono::duration<double>(Clock::now() - call.start).count();
    note_outcome();
    call.own_seconds += seconds;
    running_ = call.caller;
    if (!running_) return share_out();
    Call& caller = calls_[*running_];
    caller.own_seconds -= seconds;
    caller.leads_to_route |= call.is_stokers || call.leads_to_route || call.reason;
  }

  void note_outcome() {
    const std::optional<RouteOutcome> outcome = take_route_outcome();
    if (!outcome || !running_) return;
    calls_[*running_].reason = outcome->reason;
    calls_[*running_].is_stokers = !outcome->reason;
  }

  /// torch's time goes under the op that a route declined, or else under the outermost that is
  /// wholly torch's. An op that only leads to a route, as `linear` does, is nobody's.
  void share_out() {
    const std::scoped_lock lock(mutex_);
    for (size_t i = 0; i < calls_.size(); ++i) {
      Call& call = calls_[i];
      if (call.is_stokers) {
        times_.kernel_seconds += call.own_seconds;
        continue;
      }
      if (!call.reason && call.caller) call.booked_under = calls_[*call.caller].booked_under;
      if (!call.booked_under && call.leads_to_route && !call.reason) continue;
      const size_t owner = call.booked_under.value_or(i);
      call.booked_under = owner;
      profile::OpTime& time = times_.torch_ops[calls_[owner].op];
      time.seconds += call.own_seconds;
      if (owner != i) continue;
      time.op = call.op;
      ++time.calls;
      if (call.reason) time.reason = call.reason;
    }
    calls_.clear();
  }

  std::vector<Call> calls_;  ///< Each after its caller.
  std::optional<size_t> running_;
  mutable std::mutex mutex_;
  OpTimes times_;
};

bool OpRecorder::would_be_alone() { return !at::hasGlobalCallbacks() && !is_profiler_running(); }

// A thread's own callback could not be removed by another, as the end of a generator's scope needs.
OpRecorder::OpRecorder()
    : recording_(std::make_shared<Recording>()),
      callback_(at::addGlobalCallback(
          at::RecordFunctionCallback(&Recording::on_start, &Recording::on_end)
              .scopes({at::RecordScope::FUNCTION, at::RecordScope::USER_SCOPE}))) {
  Recording::of_thread = recording_;
}

OpRecorder::~OpRecorder() { at::removeCallback(callback_); }

OpTimes OpRecorder::times() const { return recording_->times(); }

}  // namespace stoker::dispatch
