#include "stoker/engine/loop_checker.h"

#include <algorithm>

namespace stoker::engine {
namespace {

/// This thread's latest backward pass by any Accelerator.
struct LatestBackward {
  int64_t number = 0;
  double weight = 0;
};
thread_local LatestBackward latest_backward;

bool has_any_gradient(const std::vector<at::Tensor>& parameters) {
  return std::ranges::any_of(parameters,
                             [](const at::Tensor& each) { return each.grad().defined(); });
}

}  // namespace

LoopChecker::LoopChecker() : passes_seen_(latest_backward.number) {}

void LoopChecker::refuse_step_by_hand() {
  TORCH_CHECK(
      false,
      "the loop calls optimizer.step() itself, which bypasses accumulation, clipping, the "
      "schedule, the EMA and other ranks; call accelerator.backward(loss), and then "
      "accelerator.update() in place of optimizer.step(), scheduler.step() and zero_grad()");
}

void LoopChecker::before_backward(const Window& window, int64_t grad_accum_steps) const {
  if (!has_backward_ || versions_.empty()) return;
  const bool has_stepped = std::ranges::none_of(versions_, &memory::Version::is_current);
  // An optimizer that writes through `.data` shows only in the zero_grad() that follows it.
  const bool has_cleared =
      window.micro_batches() >= grad_accum_steps && !has_any_gradient(window.parameters());
  if (has_stepped || has_cleared) refuse_step_by_hand();
}

void LoopChecker::after_backward(const Window& window, double weight) {
  latest_backward = {latest_backward.number + 1, weight};
  has_backward_ = has_own_passes_ = true;
  versions_.clear();
  for (const at::Tensor& parameter : window.parameters()) {
    if (parameter.grad().defined()) versions_.emplace_back(parameter);
  }
}

void LoopChecker::after_step(double weight) {
  latest_backward = {latest_backward.number + 1, weight};
  passes_seen_ = latest_backward.number;
  has_backward_ = false;
  has_own_passes_ = true;
}

std::optional<double> LoopChecker::before_update(const Optimizer& optimizer, const Window& window) {
  const bool is_anothers =
      std::exchange(passes_seen_, latest_backward.number) != latest_backward.number;
  if (std::exchange(has_backward_, false)) return std::nullopt;
  if (window.is_in_place() || !has_any_gradient(optimizer.parameters())) return std::nullopt;
  TORCH_CHECK(is_anothers,
              "update() has found gradients that the Accelerator has not counted, so it cannot "
              "weigh, unscale or sum them; call accelerator.backward(loss) in place of "
              "loss.backward()");
  TORCH_CHECK(!has_own_passes_,
              "update() follows another Accelerator's backward pass, which may or may not be meant "
              "for this one too; call backward(loss) on this one first, with retain_graph=True on "
              "the other if they share the loss, or leave this update() out");
  return latest_backward.weight;
}

}  // namespace stoker::engine
