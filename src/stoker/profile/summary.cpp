#include "stoker/profile/summary.h"

#include <algorithm>
#include <array>
#include <iomanip>
#include <sstream>
#include <string_view>
#include <tuple>

#include "stoker/core/span.h"

namespace stoker::profile {
namespace {

using dispatch::TraceEvent;

constexpr std::array<std::string_view, 7> kPhases{
    phase::kWaitForData, phase::kMoveBatch, phase::kForward, phase::kBackward,
    phase::kReduce,      phase::kUpdate,    phase::kSave};

std::string short_name(std::string_view phase) {
  return std::string(phase.substr(phase.rfind(':') + 1));
}

/// Empty for an event that is none. torch's DataLoader names its own wait.
std::string_view phase_of(const TraceEvent& event) {
  if (event.name.starts_with("enumerate(DataLoader)")) return phase::kWaitForData;
  const auto* found = std::ranges::find(kPhases, event.name);
  return found == kPhases.end() ? std::string_view() : *found;
}

}  // namespace

Summary::Summary(std::vector<TraceEvent> events) {
  // An event then follows those that it lies within.
  std::ranges::sort(events, {}, [](const TraceEvent& event) {
    return std::tuple(event.is_on_gpu, event.lane, event.start_ns, -event.end_ns);
  });
  for (const std::string_view name : kPhases) phases_[short_name(name)] = 0;
  struct Open {
    const TraceEvent* event;
    Row* row;
    bool is_in_phase;
  };
  std::vector<Open> open;
  for (const TraceEvent& event : events) {
    const double ms = 1e-6 * static_cast<double>(event.end_ns - event.start_ns);
    if (event.is_on_gpu) {
      Row& row = rows_["GPU: " + event.name];
      row = {row.calls + 1, row.own_ms + ms};
      continue;
    }
    while (!open.empty() &&
           (open.back().event->lane != event.lane || open.back().event->end_ns <= event.start_ns))
      open.pop_back();
    const bool is_step = event.name.starts_with(kStepPrefix);
    if (is_step) {
      ++steps_;
      span_ms_ += ms;
    }
    const bool is_in_phase = !open.empty() && open.back().is_in_phase;
    const std::string_view phase = phase_of(event);
    if (!phase.empty() && !is_in_phase) phases_[short_name(phase)] += ms;
    if (!open.empty()) open.back().row->own_ms -= ms;
    Row& row = rows_[is_step ? "(between ops)" : event.name];
    row = {row.calls + 1, row.own_ms + ms};
    open.push_back({&event, &row, is_in_phase || !phase.empty()});
  }
}

std::string Summary::text(int64_t count) const {
  if (steps_ == 0) return "No step was recorded; call step() after each training step.";
  std::ostringstream text;
  text << std::fixed << std::setprecision(3) << steps_ << " steps of "
       << span_ms_ / static_cast<double>(steps_) << " ms";
  const auto line = [&](double ms, const auto& calls, std::string_view name) {
    text << '\n'
         << std::setprecision(3) << std::setw(12) << ms / static_cast<double>(steps_)
         << std::setprecision(1) << std::setw(7) << 100 * ms / span_ms_ << '%' << std::setw(9)
         << calls << "  " << name.substr(0, 100);
  };
  text << "\n   ms a step   share           Phase, on the host";
  for (const std::string_view phase : kPhases) {
    const double ms = phases_.at(short_name(phase));
    if (ms > 0 || phase == phase::kWaitForData) line(ms, "", short_name(phase));
  }
  std::vector<std::pair<std::string, Row>> rows(rows_.begin(), rows_.end());
  std::ranges::sort(rows, {},
                    [](const auto& row) { return std::pair(-row.second.own_ms, row.first); });
  rows.resize(std::min<size_t>(rows.size(), count));
  text << "\n   ms a step   share    calls  Op or kernel, less what it calls";
  for (const auto& [name, row] : rows) line(row.own_ms, row.calls, name);
  return text.str();
}

}  // namespace stoker::profile
