#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/_foreach_add.h>

#include <map>
#include <unordered_map>

namespace stoker::python {

/// torch's fused and capturable optimizers keep each "step" on the GPU. This remembers the values,
/// so that reading them does not wait, and writes them all with one launch.
class StepCounts {
 public:
  int64_t read(const at::Tensor& step) {
    Known& known = known_[step.unsafeGetTensorImpl()];
    if (!known.step.defined() || known.version != step._version())
      known = {step, step._version(), step.item<int64_t>()};
    return known.value;
  }

  /// Takes effect at `flush`.
  void write(const at::Tensor& step, int64_t value) {
    by_change_[value - read(step)].push_back(step);
  }

  /// Forgets any that were not written.
  void flush() {
    auto before = std::exchange(known_, {});
    for (const auto& [change, steps] : std::exchange(by_change_, {})) {
      at::_foreach_add_(steps, change);
      for (const at::Tensor& step : steps) {
        const c10::TensorImpl* key = step.unsafeGetTensorImpl();
        known_[key] = {step, step._version(), before[key].value + change};
      }
    }
  }

 private:
  struct Known {
    at::Tensor step;
    int64_t version = 0;
    int64_t value = 0;
  };

  std::unordered_map<const c10::TensorImpl*, Known> known_;
  std::map<int64_t, std::vector<at::Tensor>> by_change_;
};

}  // namespace stoker::python
