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

/// A BatchNorm layer that keeps running statistics.
struct BatchNormLayer {
  std::vector<at::Tensor> floats;  ///< The statistics, and any weight and bias.
  at::Tensor num_batches_tracked;
  std::optional<double> momentum;
  std::function<void(std::optional<double>)> set_momentum;
};

/// For each module by name, parents first, whether it is in training mode. The model's name is "".
using Modes = std::vector<std::pair<std::string, bool>>;

/// A model as the engine sees it, whichever language it is written in: named tensors on a device.
/// The forward pass is a callable that each step is given.
class Model {
 public:
  virtual ~Model() = default;

  /// A tied tensor appears once, under its first name.
  virtual NamedTensors parameters() const = 0;

  /// Those of its state dictionary, and no caches.
  virtual NamedTensors buffers() const = 0;
  virtual NamedTensors buffers_and_caches() const { return buffers(); }

  /// A flat dict of live tensors, with a tied one under each of its names.
  virtual State state_dict() const = 0;

  /// Copies in the entries that the model has, and passes over the rest.
  virtual void load_state_dict(const State& state) = 0;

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
};

/// Takes a model in any of the forms in which C++ programs hold one.
class ModelRef {
 public:
  template <std::derived_from<Model> Adapter>
  ModelRef(std::shared_ptr<Adapter> model) : model_(std::move(model)) {}

  template <std::derived_from<torch::nn::Module> Module>
  ModelRef(const std::shared_ptr<Module>& module) : model_(adapt(module)) {}

  /// A TORCH_MODULE holder, such as torch::nn::Sequential.
  template <class Holder>
    requires requires(const Holder& holder) { holder.ptr(); }
  ModelRef(const Holder& holder) : model_(adapt(holder.ptr())) {}

  /// The module must outlive whatever it is handed to.
  ModelRef(torch::nn::Module& module) : model_(adapt({std::shared_ptr<void>(), &module})) {}

  Model* operator->() const { return model_.get(); }
  Model& operator*() const { return *model_; }

 private:
  static std::shared_ptr<Model> adapt(std::shared_ptr<torch::nn::Module> module);

  std::shared_ptr<Model> model_;
};

}  // namespace stoker
