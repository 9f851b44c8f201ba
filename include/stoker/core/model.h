#pragma once

// The interface through which Stoker sees a model.

#include <concepts>
#include <functional>
#include <memory>
#include <optional>

#include "stoker/core/state.h"

namespace torch::nn {
class Module;
}

namespace stoker {

/// @cond internal
/// A BatchNorm layer that keeps running statistics.
struct BatchNormLayer {
  std::vector<at::Tensor> floats;  ///< The statistics, and any weight and bias.
  at::Tensor num_batches_tracked;
  std::optional<double> momentum;
  std::function<void(std::optional<double>)> set_momentum;
};

/// For each module by name, parents first, whether it is in training mode. The model's name is "".
using Modes = std::vector<std::pair<std::string, bool>>;
/// @endcond

/// A model as Stoker sees it, whichever language it is written in: named tensors on a device. The
/// forward pass is a callable that each step is given. A program need not derive from this, since
/// ModelRef adapts any LibTorch module.
class Model {
 public:
  virtual ~Model() = default;

  /// The parameters by name. A tied tensor appears once, under its first name.
  virtual NamedTensors parameters() const = 0;

  /// The buffers of its state dict, without caches.
  virtual NamedTensors buffers() const = 0;

  /// All of its buffers.
  virtual NamedTensors buffers_and_caches() const { return buffers(); }

  /// A flat dict of live tensors, with a tied one under each of its names.
  virtual State state_dict() const = 0;

  /// Copies in the entries that the model has, and passes over the rest.
  virtual void load_state_dict(const State& state) = 0;

  /// @cond internal
  /// Returns what gives its modules back their present attributes, in a language that can.
  virtual std::function<void()> keep_attributes() {
    return [] {};
  }

  /// Parameters stay the same tensor objects, so that optimizers remain valid.
  virtual void move_to(at::Device device) = 0;

  virtual bool is_training() const = 0;

  /// Puts the model in training or evaluation mode. Returns what gives each module its mode back.
  virtual std::function<void()> switch_mode(bool training) = 0;

  virtual Modes modes() const = 0;

  /// Passes over names that the model lacks.
  virtual void set_modes(const Modes& modes) = 0;

  /// Those that are in training mode.
  virtual std::vector<BatchNormLayer> batch_norms() const = 0;
  /// @endcond
};

/// A model, as an argument. A module converts to one in any form in which C++ programs hold it.
class ModelRef {
 public:
  /// @cond internal
  template <std::derived_from<Model> Adapter>
  ModelRef(std::shared_ptr<Adapter> model) : model_(std::move(model)) {}
  /// @endcond

  /// Shares a module.
  template <std::derived_from<torch::nn::Module> Module>
  ModelRef(const std::shared_ptr<Module>& module) : model_(adapt(module)) {}

  /// Shares the module of a TORCH_MODULE holder, such as torch::nn::Sequential.
  template <class Holder>
    requires requires(const Holder& holder) { holder.ptr(); }
  ModelRef(const Holder& holder) : model_(adapt(holder.ptr())) {}

  /// The module must outlive whatever it is handed to.
  ModelRef(torch::nn::Module& module) : model_(adapt({std::shared_ptr<void>(), &module})) {}

  /// Reaches the model's named tensors.
  Model* operator->() const { return model_.get(); }

  /// The model.
  Model& operator*() const { return *model_; }

 private:
  static std::shared_ptr<Model> adapt(std::shared_ptr<torch::nn::Module> module);

  std::shared_ptr<Model> model_;
};

}  // namespace stoker
