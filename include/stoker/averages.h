#pragma once

// Running averages of a model's parameters and buffers. They are kept in fp32, or in the weights'
// own type if that is wider. Integer tensors and masks are copied and not averaged.

#include <c10/util/FunctionRef.h>

#include <memory>
#include <optional>

#include "stoker/core/model.h"
#include "stoker/core/tree.h"
#include "stoker/optimizers.h"

namespace stoker {

namespace optim {
class Averages;
}

/// While it lives, the model holds the averages in place of its weights.
class [[nodiscard]] AveragedWeights {
 public:
  /// @cond internal
  /// Each weight, and a copy of it.
  using Originals = std::vector<std::pair<at::Tensor, at::Tensor>>;

  explicit AveragedWeights(optim::Averages& averages);
  ~AveragedWeights();
  AveragedWeights(const AveragedWeights&) = delete;
  AveragedWeights& operator=(const AveragedWeights&) = delete;

  /// Leaves the model as it now is.
  void keep();
  /// @endcond

 private:
  optim::Averages* averages_;
  Originals originals_;
};

/// An exponential moving average of a model's parameters and buffers:
///
///     average += (1 - decay) (weight - average)
///
/// It starts as a copy of them. With `warmup`, the decay of update n, counted from 1, is at most
/// (1 + n) / (10 + n), so that the first weights soon fade.
class EMA {
 public:
  /// Copies the model's parameters and buffers, in fp32 or their own type if that is wider. With
  /// the CPU as its `device`, the average of a GPU model takes none of the GPU's memory.
  explicit EMA(const ModelRef& model, double decay = 0.9999,
               std::optional<at::Device> device = std::nullopt, bool warmup = true);

  /// @cond internal
  ~EMA();
  EMA(const EMA&) = delete;
  EMA& operator=(const EMA&) = delete;
  /// @endcond

  /// Moves the average towards the model's weights. Does nothing while an Accelerator has the EMA,
  /// since its updates move the average already.
  void update();

  /// While the result lives, the model holds the averages in place of its weights.
  AveragedWeights average_parameters() { return AveragedWeights(*averages_); }

  /// What an EMA saves.
  struct StateDict {
    double decay = 0;       ///< The decay after any warm-up.
    int64_t updates = 0;    ///< How often the average has moved.
    NamedTensors averages;  ///< The live tensors, not copies.
    bool warmup = false;    ///< Whether the decay warms up.
  };

  /// The averages and the settings.
  StateDict state_dict() const;
  /// Restores a state. Changes nothing unless every name and shape fits.
  void load_state_dict(const StateDict& state);

  /// The decay after any warm-up.
  double decay() const { return decay_; }

  /// Changes the decay of later updates.
  void set_decay(double decay);

  /// How often the average has moved.
  int64_t updates() const { return updates_; }

  /// Whether the decay warms up.
  bool warmup() const { return warmup_; }

  /// @cond internal
  /// `update` does nothing for as long as the result is kept.
  TakeoverGuard take_over() { return TakeoverGuard(driver_); }

  /// How far the next update moves the average towards the weights.
  double one_minus_decay() const;

  optim::Averages& averages() { return *averages_; }
  void count_update(int64_t change = 1) { updates_ += change; }
  /// @endcond

 private:
  double decay_;
  bool warmup_;
  std::unique_ptr<optim::Averages> averages_;
  int64_t updates_ = 0;
  std::weak_ptr<TakeoverGuard::Token> driver_;
};

/// Stochastic weight averaging: the plain mean of a model's weights at the ends of its last epochs.
class SWA {
 public:
  /// Averages from epoch `swa_start_epoch` on. The mean is kept on `device`, by default the
  /// model's.
  SWA(const ModelRef& model, int64_t swa_start_epoch, double swa_lr,
      std::optional<at::Device> device = std::nullopt);

  /// @cond internal
  ~SWA();
  SWA(SWA&&) noexcept;
  SWA& operator=(SWA&&) noexcept;
  /// @endcond

  /// Names the optimizer whose learning rate `update` sets. It must outlive this.
  void attach_optimizer(OptimizerRef optimizer) { optimizer_ = std::move(optimizer); }

  /// Call at the end of each epoch. From `swa_start_epoch` on, this adds the weights to the mean
  /// and sets the learning rate to `swa_lr`.
  void update(int64_t epoch);

  /// Puts the mean into the model, with the mean of any BatchNorm statistics.
  void finalize();

  /// Puts the mean into the model, and measures BatchNorm's statistics anew by calling
  /// `forward(batch)` on each of `batches` in training mode. If that throws, the model is left as
  /// it was.
  template <class Batches, class Forward>
  void finalize(Batches&& batches, const Forward& forward) {
    finalize_with([&](c10::function_ref<void(const Tree&)> announce) {
      for (const Tree& batch : batches) {
        announce(batch);
        forward(batch);
      }
    });
  }

  /// @cond internal
  /// The same for hosts that run the loop: `run(announce)` announces each batch before its pass.
  void finalize_with(c10::function_ref<void(c10::function_ref<void(const Tree&)>)> run);
  /// @endcond

  /// What an SWA saves.
  struct StateDict {
    int64_t count = 0;      ///< How many sets of weights the mean is over.
    NamedTensors averages;  ///< The live tensors, not copies.
  };

  /// The mean and its count.
  StateDict state_dict() const;
  /// Restores a state. Changes nothing unless every name and shape fits.
  void load_state_dict(const StateDict& state);

  /// How many sets of weights the mean is over.
  int64_t count() const { return count_; }

  /// The model that it averages.
  Model& model() const;

 private:
  void check_started() const;

  int64_t start_epoch_;
  double lr_;
  std::unique_ptr<optim::Averages> averages_;
  std::optional<OptimizerRef> optimizer_;
  int64_t count_ = 0;
};

}  // namespace stoker
