#include "stoker/core/model.h"

#include <torch/nn/module.h>
#include <torch/nn/modules/batchnorm.h>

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

template <class Layer>
void note_if_batch_norm(const std::shared_ptr<torch::nn::Module>& module,
                        std::vector<BatchNormLayer>& found) {
  const auto layer = std::dynamic_pointer_cast<Layer>(module);
  if (!layer || !layer->is_training() || !layer->options.track_running_stats()) return;
  std::vector<at::Tensor> floats = layer->parameters();
  floats.insert(floats.end(), {layer->running_mean, layer->running_var});
  found.push_back({std::move(floats), layer->num_batches_tracked, layer->options.momentum(),
                   [layer](std::optional<double> momentum) { layer->options.momentum(momentum); }});
}

class LibTorchModel final : public Model {
 public:
  explicit LibTorchModel(std::shared_ptr<torch::nn::Module> module) : module_(std::move(module)) {}

  NamedTensors parameters() const override { return without_repeats(module_->named_parameters()); }
  NamedTensors buffers() const override { return without_repeats(module_->named_buffers()); }
  void move_to(at::Device device) override { module_->to(device); }
  bool is_training() const override { return module_->is_training(); }
  State state_dict() const override { return State::of(tensors().pairs()); }

  void load_state_dict(const State& state) override {
    const c10::NoGradGuard no_grad;
    const auto own = tensors();
    for (const auto& [name, entry] : state.dict()) {
      const at::Tensor* tensor = own.find(name);
      if (!tensor) continue;
      TORCH_CHECK_VALUE(entry.tensor().sizes() == tensor->sizes(), "'", name, "' is ",
                        entry.describe(), ", but the model's has shape ", tensor->sizes());
      tensor->copy_(entry.tensor());
    }
  }

  std::function<void()> switch_mode(bool training) override {
    std::vector<std::pair<std::shared_ptr<torch::nn::Module>, bool>> modes;
    for (const auto& module : modules()) modes.emplace_back(module, module->is_training());
    module_->train(training);
    return [modes] {
      for (const auto& [module, mode] : modes) module->train(mode);
    };
  }

  Modes modes() const override {
    Modes all{{"", module_->is_training()}};
    for (const auto& module : module_->named_modules("", /*include_self=*/false)) {
      all.emplace_back(module.key(), module.value()->is_training());
    }
    return all;
  }

  void set_modes(const Modes& modes) override {
    const auto named = module_->named_modules("", /*include_self=*/false);
    for (const auto& [name, training] : modes) {
      if (const auto* module = name.empty() ? &module_ : named.find(name))
        (*module)->train(training);
    }
  }

  std::vector<BatchNormLayer> batch_norms() const override {
    std::vector<BatchNormLayer> found;
    for (const auto& module : modules()) {
      note_if_batch_norm<torch::nn::BatchNorm1dImpl>(module, found);
      note_if_batch_norm<torch::nn::BatchNorm2dImpl>(module, found);
      note_if_batch_norm<torch::nn::BatchNorm3dImpl>(module, found);
    }
    return found;
  }

 private:
  torch::OrderedDict<std::string, at::Tensor> tensors() const {
    auto all = module_->named_parameters();
    all.update(module_->named_buffers());
    return all;
  }

  /// Parents first. LibTorch's own list needs the top module to be owned by a shared pointer.
  std::vector<std::shared_ptr<torch::nn::Module>> modules() const {
    auto all = module_->modules(/*include_self=*/false);
    all.insert(all.begin(), module_);
    return all;
  }

  std::shared_ptr<torch::nn::Module> module_;
};

}  // namespace

std::shared_ptr<Model> ModelRef::adapt(std::shared_ptr<torch::nn::Module> module) {
  TORCH_CHECK_VALUE(module, "the model is a null pointer; construct the module first");
  return std::make_shared<LibTorchModel>(std::move(module));
}

}  // namespace stoker
