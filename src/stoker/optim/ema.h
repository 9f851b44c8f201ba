#pragma once

#include <memory>

#include "stoker/optim/averages.h"

namespace stoker {

/// An exponential moving average of a model's parameters and buffers:
///
///     average += (1 - decay) (weight - average)
///
/// It starts as a copy of them, and is kept as optim::Averages says. With `warmup`, the decay of
/// update n, counted from 1, is at most (1 + n) / (10 + n), so that the first weights soon fade.
class EMA {
 public:
  /// With the CPU as its `device`, the average of a GPU model takes none of the GPU's memory.
  explicit EMA(const ModelRef& model, double decay = 0.9999,
               std::optional<at::Device> device = std::nullopt, bool warmup = true);
  EMA(const EMA&) = delete;
  EMA& operator=(const EMA&) = delete;

  /// Does nothing while an Accelerator has the EMA, since its updates move the average already.
  void update();

  /// While the result lives, the model holds the averages in place of its weights.
  optim::Averages::Swap average_parameters() { return optim::Averages::Swap(averages_); }

  struct State {
    double decay = 0;
    int64_t updates = 0;
    NamedTensors averages;  ///< The live tensors, not copies.
    bool warmup = false;
  };
  State state_dict() const { return {decay_, updates_, averages_.tensors(), warmup_}; }
  /// Changes nothing unless every name and shape fits.
  void load_state_dict(const State& state);

  double decay() const { return decay_; }
  void set_decay(double decay);
  int64_t updates() const { return updates_; }
  bool warmup() const { return warmup_; }

  // What follows is for the Accelerator and its update.

  /// `update` does nothing for as long as the result is kept.
  std::shared_ptr<void> take_over();

  /// How far the next update moves the average towards the weights.
  double next_rate() const;

  optim::Averages& averages() { return averages_; }
  void count_update(int64_t change = 1) { updates_ += change; }

 private:
  double decay_;
  bool warmup_;
  optim::Averages averages_;
  int64_t updates_ = 0;
  std::weak_ptr<void> driver_;
};

}  // namespace stoker
