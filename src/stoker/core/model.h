#pragma once

#include <concepts>
#include <memory>

#include "stoker/core/tensors.h"

namespace torch::nn {
class Module;
}

namespace stoker {

/// A model as the engine sees it, whichever language it is written in: named tensors on a device.
/// The forward pass is a callable that each step is given.
class Model {
 public:
  virtual ~Model() = default;

  /// A tied tensor appears once, under its first name.
  virtual NamedTensors parameters() const = 0;
  virtual NamedTensors buffers() const = 0;

  /// Parameters stay the same tensor objects, so that optimizers remain valid.
  virtual void move_to(at::Device device) = 0;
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
