#pragma once

#include <c10/util/FunctionRef.h>

#include <optional>

#include "stoker/core/tree.h"
#include "stoker/optim/averages.h"
#include "stoker/optim/optimizer.h"

namespace stoker {

/// Stochastic weight averaging: the plain mean of a model's weights at the ends of its last epochs.
class SWA {
 public:
  SWA(const ModelRef& model, int64_t swa_start_epoch, double swa_lr,
      std::optional<at::Device> device = std::nullopt);

  /// The optimizer whose rate `update` sets. It must outlive this.
  void attach_optimizer(OptimizerRef optimizer) { optimizer_ = std::move(optimizer); }

  /// Call at the end of each epoch. From `swa_start_epoch` on, this adds the weights to the mean
  /// and sets the learning rate to `swa_lr`.
  void update(int64_t epoch);

  /// Installs the mean, with the mean of any BatchNorm statistics.
  void finalize();

  /// Installs the mean, and measures BatchNorm's statistics anew by calling `forward(batch)` on
  /// each of `batches` in training mode. If that throws, the model is left as it was.
  template <class Batches, class Forward>
  void finalize(Batches&& batches, const Forward& forward) {
    finalize_with([&](c10::function_ref<void(const Tree&)> announce) {
      for (const Tree& batch : batches) {
        announce(batch);
        forward(batch);
      }
    });
  }

  /// The same for hosts that run the loop: `run(announce)` announces each batch before its pass.
  void finalize_with(c10::function_ref<void(c10::function_ref<void(const Tree&)>)> run);

  struct State {
    int64_t count = 0;
    NamedTensors averages;  ///< The live tensors, not copies.
  };
  State state_dict() const { return {count_, averages_.tensors()}; }
  /// Changes nothing unless every name and shape fits.
  void load_state_dict(const State& state);

  /// How many sets of weights the mean is over.
  int64_t count() const { return count_; }
  Model& model() const { return averages_.model(); }

 private:
  void check_started() const;

  int64_t start_epoch_;
  double lr_;
  optim::Averages averages_;
  std::optional<OptimizerRef> optimizer_;
  int64_t count_ = 0;
};

}  // namespace stoker
