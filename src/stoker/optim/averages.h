#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "stoker/averages.h"

namespace stoker::optim {

/// What EMA and SWA share. On a CPU, a frozen weight's average shares the weight's memory until
/// either is written to, so that an adapter's base costs nothing.
class Averages {
 public:
  struct Entry {
    std::string name;
    at::Tensor weight;
    at::Tensor average;

    bool is_shared() const;
  };

  /// Without a `device`, each average stays with its weight. `owner` names them in errors.
  Averages(ModelRef model, const char* owner, std::optional<at::Device> device);

  /// The entries, brought up to date with the model's buffers, devices and layouts.
  /// Throws while the averages are swapped in.
  std::span<const Entry> entries_to_update();

  /// The same, with each mask's average set to the mask, so that averaging leaves it one.
  std::span<const Entry> entries_to_average();

  /// average += one_minus_decay (weight - average).
  void update(double one_minus_decay);

  /// Puts the averages in the model, and returns each weight with a copy of what it held.
  AveragedWeights::Originals swap_in();
  void swap_out(const AveragedWeights::Originals& originals);

  /// The live tensors, not copies.
  NamedTensors tensors() const;

  /// Changes nothing unless every name and shape fits.
  void load(const NamedTensors& saved);

  /// From now on each average has memory of its own, as a budget's plan assumes.
  void stop_sharing();

  Model& model() const { return *model_; }
  bool is_swapped_in() const { return swaps_ > 0; }
  bool has_own_device() const { return device_.has_value(); }

 private:
  at::Tensor copy_for(const at::Tensor& weight, const at::Tensor& values) const;
  bool can_share(const at::Tensor& weight) const;
  void share_where_equal();
  void follow_buffers();

  ModelRef model_;
  const char* owner_;
  std::optional<at::Device> device_;
  std::vector<Entry> entries_;  ///< The parameters, then the buffers.
  size_t parameters_ = 0;
  int swaps_ = 0;
  bool shares_ = true;
  bool was_loaded_ = false;  ///< Since the last update.
};

}  // namespace stoker::optim
