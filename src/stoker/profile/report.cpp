#include "stoker/report.h"

#include <c10/util/StringUtil.h>

#include <algorithm>
#include <array>
#include <iomanip>
#include <span>
#include <sstream>

#include "stoker/hardware.h"

namespace stoker::profile {
namespace {

std::string with_decimals(double value, int decimals, std::string_view unit) {
  return c10::str(std::fixed, std::setprecision(decimals), value, unit);
}

std::string timing_row(std::string_view name, const std::string& amount) {
  return c10::str("\n  ", std::left, std::setw(24), name, ' ', std::right, std::setw(13), amount);
}

std::string timing_row(std::string_view name, const std::string& amount, double share,
                       const std::string& remark) {
  return c10::str(timing_row(name, amount), std::setw(6), with_decimals(100 * share, 0, "%"),
                  remark.empty() ? "" : "  ", remark);
}

std::string text_of_phases(const Timing& timing) {
  double total = 0;
  for (const auto& [phase, seconds] : timing.phases) total += seconds;
  std::string text =
      c10::str("\nTime of ", timing.steps, timing.steps == 1 ? " step" : " steps",
               timing.is_of_host ? ", on the host, which runs ahead of the GPU" : "");
  constexpr double kLeastShown = 0.0005;
  for (const auto& [phase, seconds] : timing.phases) {
    if (seconds < kLeastShown * total) continue;
    text += timing_row(name_of(phase), with_decimals(seconds, 3, " s"), seconds / total,
                       phase == Phase::other ? "between steps, as in a loader of your own" : "");
  }
  return text;
}

std::string text_of_sample(const Timing::Sample& sample) {
  if (sample.steps == 0) return "";
  const auto row = [&](std::string_view name, double seconds, const std::string& remark = "") {
    return timing_row(name, with_decimals(1e3 * seconds, 2, " ms"), seconds / sample.seconds,
                      remark);
  };
  double in_torch = 0;
  for (const OpTime& op : sample.torch_ops) in_torch += op.seconds;
  std::string text = c10::str("\nTime within a step, from ", sample.steps, " sampled");
  text += row("Stoker's kernels", sample.kernel_seconds) + row("torch's ops", in_torch);
  text += row("the rest", sample.seconds - sample.kernel_seconds - in_torch,
              "Python, autograd and compiled code");
  constexpr size_t kOpsShown = 6;
  const auto shown =
      std::span(sample.torch_ops).first(std::min(kOpsShown, sample.torch_ops.size()));
  if (!shown.empty()) text += "\nLargest ops that went to torch";
  for (const OpTime& op : shown) {
    const std::string calls = with_decimals(op.calls, 0, op.calls < 1.5 ? " call" : " calls");
    text += row(op.op, op.seconds, op.reason.empty() ? calls : calls + " (" + op.reason + ")");
  }
  return text;
}

std::string text_of_skipped_work(const std::map<Work, double>& work) {
  const auto is_arithmetic = [](Work kind) {
    return kind != Work::unstored_logits && kind != Work::embedding_rows;
  };
  double multiply_adds = 0;
  for (const auto& [kind, amount] : work) multiply_adds += is_arithmetic(kind) ? amount : 0;
  std::string text;
  for (const auto& [kind, amount] : work) {
    if (kind == Work::multiplied || amount == 0) continue;
    text += is_arithmetic(kind)
                ? timing_row(name_of(kind), with_decimals(2e-9 * amount, 2, " GFLOP"),
                             amount / multiply_adds, "of the arithmetic of Stoker's matmuls")
                : timing_row(name_of(kind), format_bytes(amount));
  }
  return text.empty() ? text : "\nWork skipped" + text;
}

}  // namespace

std::string_view name_of(Phase phase) {
  constexpr std::array kNames{"warm_up", "wait_for_data", "move_batch", "forward", "backward",
                              "reduce",  "update",        "evaluate",   "save",    "other"};
  return kNames.at(static_cast<size_t>(phase));
}

std::string_view name_of(Work work) {
  constexpr std::array kNames{"multiplied", "zero_rows", "ignored_logits", "unstored_logits",
                              "embedding_rows"};
  return kNames.at(static_cast<size_t>(work));
}

std::string Timing::text() const {
  return (steps == 0 ? "" : text_of_phases(*this) + text_of_sample(sample)) +
         text_of_skipped_work(work);
}

}  // namespace stoker::profile

namespace stoker {

std::string Report::text() const {
  size_t width = 0;
  for (const Feature& feature : features) width = std::max(width, feature.name.size());
  for (const OpUse& use : ops) width = std::max(width, use.op.size());
  std::ostringstream text;
  const auto row = [&](const std::string& name) -> std::ostream& {
    return text << "\n  " << std::left << std::setw(static_cast<int>(width) + 2) << name;
  };

  text << "Stoker";
  for (const Feature& feature : features) row(feature.name) << feature.state;
  text << timing.text();
  if (!ops.empty()) text << "\nCalls of routed ops";
  for (const OpUse& use : ops) {
    row(use.op) << use.taken << " by Stoker";
    if (use.declined > 0) text << ", " << use.declined << " by torch (" << use.reason << ")";
  }
  return text.str();
}

std::string Report::summary() const {
  constexpr size_t kShown = 4;
  std::string line = "Stoker:";
  for (size_t i = 0; i < std::min(kShown, features.size()); ++i) {
    line += (i == 0 ? " " : "; ") + features[i].name + " " + features[i].state;
  }
  return line;
}

std::ostream& operator<<(std::ostream& stream, const Report& report) {
  return stream << report.text();
}

}  // namespace stoker
