#pragma once

#include <memory>
#include <vector>

#include "stoker/core/model.h"

namespace stoker {

/// An exponential moving average of a model's parameters:
///
///     average += (1 - decay) (weight - average)
///
/// It starts as a copy of the weights and is kept in fp32, or in the weights' own type if that is
/// wider. Buffers are not averaged.
class EMA {
 public:
  explicit EMA(const ModelRef& model, double decay = 0.9999);
  EMA(const EMA&) = delete;
  EMA& operator=(const EMA&) = delete;

  /// Does nothing while an Accelerator has the EMA, since its updates move the average already.
  void update();

  /// While it lives, the model holds the averages in place of its weights.
  class [[nodiscard]] Swap {
   public:
    explicit Swap(EMA& ema);
    ~Swap();
    Swap(const Swap&) = delete;
    Swap& operator=(const Swap&) = delete;

   private:
    EMA* ema_;
    std::vector<at::Tensor> weights_;
  };
  Swap average_parameters() { return Swap(*this); }

  struct State {
    double decay = 0;
    int64_t updates = 0;
    NamedTensors averages;  ///< By parameter name; the live tensors, not copies.
  };
  State state_dict() const;
  /// Changes nothing unless every name and shape fits.
  void load_state_dict(const State& state);

  double decay() const { return decay_; }
  void set_decay(double decay);
  int64_t updates() const { return updates_; }

  // What follows is for the Accelerator and its update.

  struct Entry {
    std::string name;
    at::Tensor weight;
    at::Tensor average;
  };

  /// `update` does nothing for as long as the result is kept.
  std::shared_ptr<void> take_over();

  /// The entries, with each average on its weight's device and in its layout.
  /// Throws while the averages are swapped in.
  const std::vector<Entry>& entries_to_update();

  void count_update() { ++updates_; }

 private:
  std::vector<Entry> entries_;
  double decay_ = 0;
  int64_t updates_ = 0;
  int swaps_ = 0;
  std::weak_ptr<void> driver_;
};

}  // namespace stoker
