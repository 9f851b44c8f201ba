#include "stoker/ops/counted_labels.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/stack.h>

#include "stoker/ops/online_softmax.h"

namespace stoker::ops {
namespace {

struct CountedLabels {
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> targets;
  double weight;
};

thread_local std::optional<CountedLabels> last_counted;

}  // namespace

WaitPermit WaitPermit::try_to_take() {
  thread_local std::weak_ptr<std::atomic<bool>> latest;
  WaitPermit permit;
  if (const auto is_held = latest.lock(); is_held && *is_held) return permit;
  latest = permit.is_held_ = std::make_shared<std::atomic<bool>>(true);
  return permit;
}

void WaitPermit::release() const {
  if (is_held_) *is_held_ = false;
}

int64_t count_on_host(const Labels& labels, const at::Tensor& targets) {
  at::Tensor sums = (labels.targets >= 0).sum(at::kDouble).unsqueeze(0);
  if (labels.class_weights.defined())
    sums = at::stack({sums[0], target_weights(labels, at::kDouble).sum(at::kDouble)});
  sums = sums.cpu();
  last_counted = {decltype(CountedLabels::targets)(targets.getIntrusivePtr()),
                  sums[-1].item<double>()};
  return sums[0].item<int64_t>();
}

std::optional<double> counted_weight_of(const at::Tensor& targets) {
  if (!last_counted || last_counted->targets._unsafe_get_target() != targets.unsafeGetTensorImpl())
    return std::nullopt;
  return last_counted->weight;
}

void forget_counted_labels() { last_counted.reset(); }

}  // namespace stoker::ops
