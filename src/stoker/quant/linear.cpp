#include <torch/nn/modules/linear.h>

#include <algorithm>

#include "stoker/quant/frozen.h"

namespace stoker::quant {

LinearImpl::LinearImpl(const torch::nn::LinearOptions& options) : options(options) {
  LinearImpl::reset();
}

void LinearImpl::reset() {
  const torch::nn::LinearImpl plain(options);
  if (packed_.empty()) weight = register_parameter("weight", plain.weight);
  if (options.bias()) bias = register_parameter("bias", plain.bias);
  for (auto& [name, buffer] : packed_) buffer = register_buffer(name, buffer.clone());
}

at::Tensor LinearImpl::forward(const at::Tensor& input) {
  const std::optional<Quantized> packed = quantized_weight();
  return packed ? linear(input, *packed, bias) : at::linear(input, weight, bias);
}

std::optional<Quantized> LinearImpl::quantized_weight() const {
  if (packed_.empty()) return std::nullopt;
  return weight_in(format_, packed_[0].second, packed_[1].second,
                   {options.out_features(), options.in_features()});
}

void LinearImpl::to(at::Device device, at::ScalarType type, bool non_blocking) {
  to(device, non_blocking);
  to(type, non_blocking);
}

void LinearImpl::to(at::ScalarType type, bool non_blocking) {
  for (const at::Tensor& parameter : parameters()) {
    parameter.set_data(parameter.to(type, non_blocking));
  }
}

void LinearImpl::replace_weight(Format format, const NamedTensors& buffers) {
  if (!packed_.empty()) return;  // A layer may have several names.
  parameters_.erase("weight");
  weight.reset();
  format_ = format;
  packed_ = buffers;
  for (const auto& [name, buffer] : packed_) register_buffer(name, buffer);
}

void quantize_frozen(torch::nn::Module& model, std::string_view format_name,
                     const std::vector<std::string>& skip) {
  const Format format = format_named(format_name);
  std::vector<ModuleInfo> modules;
  std::vector<LinearImpl*> layers;
  const auto note = [&](const std::string& name, torch::nn::Module& module) {
    const auto* fixed = module.as<torch::nn::Linear>();
    TORCH_CHECK_TYPE(
        !fixed || fixed->weight.requires_grad() ||
            std::ranges::any_of(skip, [&](auto& part) { return is_in_name(part, name); }),
        "layer '", name, "' is a torch::nn::Linear, which cannot be converted; ",
        "declare it a stoker::quant::Linear, or list it in skip");
    ModuleInfo& info = modules.emplace_back(name, module.parameters(/*recurse=*/false));
    std::ranges::copy(module.buffers(/*recurse=*/false), std::back_inserter(info.tensors));
    const LinearImpl* layer = layers.emplace_back(module.as<LinearImpl>());
    if (layer) info.weight = layer->weight;
  };
  model.apply(torch::nn::Module::NamedModuleApplyFunction(note));
  for (const auto& [index, buffers] : plan_conversions(modules, format, skip)) {
    layers[index]->replace_weight(format, buffers);
  }
}

}  // namespace stoker::quant
