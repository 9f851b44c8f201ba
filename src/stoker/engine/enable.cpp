#include "stoker/enable.h"

#include <c10/util/StringUtil.h>

#include <algorithm>
#include <optional>

#include "stoker/dispatch/route_registry.h"
#include "stoker/dispatch/scope.h"
#include "stoker/engine/describe.h"
#include "stoker/optim/stand_ins.h"
#include "stoker/runtime/cuda.h"
#include "stoker/runtime/kernel_choice.h"
#include "stoker/runtime/table_gradients.h"
#include "stoker/runtime/work_counts.h"

namespace stoker {
namespace {

/// The process's counts so far.
Report usage_so_far() {
  Report usage{.ops = dispatch::ProcessScope::settings()->tally->uses()};
  for (size_t kind = 0; kind < runtime::work_counts.size(); ++kind) {
    usage.timing.work[static_cast<profile::Work>(kind)] = runtime::work_counts[kind];
  }
  return usage;
}

Report usage_since(const Report& start) {
  Report usage = usage_so_far();
  for (OpUse& use : usage.ops) {
    const auto earlier = std::ranges::find(start.ops, use.op, &OpUse::op);
    if (earlier == start.ops.end()) continue;
    use.taken -= earlier->taken;
    use.declined -= earlier->declined;
    if (use.declined == 0) use.reason.clear();
  }
  std::erase_if(usage.ops, [](const OpUse& use) { return use.taken + use.declined == 0; });
  for (auto& [kind, amount] : usage.timing.work) amount -= start.timing.work.at(kind);
  return usage;
}

std::string state_of_stand_in(const Report& usage, std::string_view op, const char* if_unused) {
  const auto use = std::ranges::find(usage.ops, op, &OpUse::op);
  if (use == usage.ops.end()) return if_unused;
  if (use->declined == 0) return "fused";
  return c10::str(use->taken > 0 ? "fused in part, and else " : "", "torch's own, for ",
                  use->reason);
}

}  // namespace

struct Enabled::Parts {
  std::optional<dispatch::ProcessScope> scope{std::in_place};
  Report at_start = usage_so_far();
};

Enabled::Enabled() {
  runtime::fastest_isa();  // A bad STOKER_CPU is refused here, and not in the middle of a step.
  parts_ = std::make_unique<Parts>();
}

Enabled::~Enabled() = default;
Enabled::Enabled(Enabled&&) noexcept = default;
Enabled& Enabled::operator=(Enabled&&) noexcept = default;

void Enabled::disable() {
  parts_->scope.reset();
  if (!dispatch::current_scope()) runtime::TableGradients::of_thread().clear();
}

Report Enabled::report() const {
  Report report = usage_since(parts_->at_start);
  int64_t taken = 0;
  int64_t declined = 0;
  for (const OpUse& use : report.ops) {
    taken += use.taken;
    declined += use.declined;
  }
  report.features = {
      {"kernels", engine::kernels_on(at::kCPU) + ", for tensors on the CPU"},
      {"calls", c10::str(taken, " by Stoker, ", declined, " left to torch")},
      {"optimizer", state_of_stand_in(report, optim::kStepOp,
                                      "no step of Python's Adam, AdamW, SGD, RMSprop, Adafactor or "
                                      "Muon so far; any other runs as it is")},
      {"clipping", state_of_stand_in(report, optim::kClipOp, "none fused so far")},
      {"memory pool", engine::pool_state()}};
  if (const std::optional<c10::Device> gpu = runtime::latest_gpu())
    report.features.insert(report.features.begin() + 1, {"gpu kernels", engine::kernels_on(*gpu)});
  for (const std::string& failure : runtime::failed_checks())
    report.features.push_back({"failed check", failure});
  return report;
}

}  // namespace stoker
