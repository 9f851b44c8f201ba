#include "stoker/core/model.h"

#include <torch/nn/module.h>

#include <unordered_set>

namespace stoker {
namespace {

NamedTensors without_repeats(const torch::OrderedDict<std::string, at::Tensor>& tensors) {
  NamedTensors distinct;
  std::unordered_set<const c10::TensorImpl*> seen;
  for (const auto& item : tensors) {
    if (seen.insert(item.value().unsafeGetTensorImpl()).second) distinct.push_back(item.pair());
  }
  return distinct;
}

class LibTorchModel final : public Model {
 public:
  explicit LibTorchModel(std::shared_ptr<torch::nn::Module> module) : module_(std::move(module)) {}

  NamedTensors parameters() const override { return without_repeats(module_->named_parameters()); }
  NamedTensors buffers() const override { return without_repeats(module_->named_buffers()); }
  void move_to(at::Device device) override { module_->to(device); }

 private:
  std::shared_ptr<torch::nn::Module> module_;
};

}  // namespace

std::shared_ptr<Model> ModelRef::adapt(std::shared_ptr<torch::nn::Module> module) {
  TORCH_CHECK_VALUE(module, "the model is a null pointer; construct the module first");
  return std::make_shared<LibTorchModel>(std::move(module));
}

}  // namespace stoker
