#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <mutex>
#include <vector>

#include "stoker/memory/tensor_metadata.h"
#include "stoker/optim/optimizer.h"
#include "stoker/runtime/table_gradients.h"

namespace stoker::engine {

/// The gradients of the micro-batches since the last update, weighted by their counts.
///
/// They live in the parameters' `grad`, where another Accelerator's backward pass could add to
/// them, as a GAN's generator does to its discriminator. So one window at a time has its gradients
/// in place on a thread, and the others keep theirs aside.
class Window : public std::enable_shared_from_this<Window> {
 public:
  explicit Window(OptimizerRef optimizer) : optimizer_(std::move(optimizer)) {}

  /// Puts the window's gradients, and no others, in place for as long as it lives. An empty window
  /// clears whatever gradients its parameters have.
  class InPlace {
   public:
    explicit InPlace(Window& window);
    ~InPlace();
    InPlace(const InPlace&) = delete;
    InPlace& operator=(const InPlace&) = delete;

   private:
    Window* window_;
    std::unique_lock<std::recursive_mutex> lock_;
    runtime::TableGradients::InUse tables_;
  };

  /// From now on, large embedding tables keep their gradients' memory between windows.
  void keep_table_gradients() { tables_ = std::make_unique<runtime::TableGradients>(parameters_); }

  /// The weight that the gradient of a mean over `count` things must have.
  double weigh(double count);

  /// For an empty window: the count that is to have weight 1.
  void use_unit(double count) { unit_count_ = count; }

  /// Counts a micro-batch whose gradients are in.
  void add(double count);

  /// Keeps a reference to each gradient, so that a `zero_grad()` left over from a plain loop does
  /// not lose the micro-batches so far.
  void hold_gradients();

  /// Copies any gradient that backward has just handed over. It may lie in a CUDA graph's memory,
  /// which the next micro-batch overwrites.
  void own_gradients();

  /// Adds gradients, one for each parameter, that came from elsewhere. Some may be undefined.
  void add_gradients(const std::vector<at::Tensor>& gradients, double factor);

  /// Clears the gradients and the counts, and any gradients that the optimizer holds.
  void close();

  /// Whether the parameters' gradients are this window's.
  bool is_in_place() const { return micro_batches_ > 0 && !is_aside_; }

  /// The gradients go by `names`, which are those of the optimizer's parameters.
  State state_dict(const std::vector<std::string>& names);
  void load_state_dict(const State& state, const std::vector<std::string>& names);

  const std::vector<at::Tensor>& parameters() const { return parameters_; }
  int64_t micro_batches() const { return micro_batches_; }
  double total_count() const { return total_count_; }

  /// Turns the accumulated gradients into their weighted mean. 0 if there is no sample.
  double gradient_scale() const { return total_count_ > 0 ? unit_count_ / total_count_ : 0; }

 private:
  void clear();
  bool was_zeroed() const;
  void set_aside();
  void put_in_place();

  OptimizerRef optimizer_;
  std::recursive_mutex mutex_;
  std::vector<at::Tensor> parameters_;
  std::unique_ptr<runtime::TableGradients> tables_;
  std::vector<at::Tensor> held_;
  std::vector<memory::Version> held_versions_;
  std::vector<bool> is_owned_;
  bool is_aside_ = false;
  int64_t micro_batches_ = 0;
  int guards_ = 0;
  double total_count_ = 0;
  double unit_count_ = 0;  ///< The first count has weight 1, so equal counts cost no rounding.
};

}  // namespace stoker::engine
