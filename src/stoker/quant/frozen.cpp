#include "stoker/quant/frozen.h"

#include <torch/nn/modules/linear.h>

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "stoker/core/text.h"

namespace stoker::quant {
namespace {

NamedTensors buffers_for(std::string_view layer, const at::Tensor& weight, Format format) {
  const Quantized packed = quantize(weight, format);
  TORCH_CHECK_VALUE(weight.is_meta() || packed.scales().isfinite().all().item<bool>(),
                    "the weight of layer '", layer, "' holds ", weight.abs().max().item<double>(),
                    ", which ", name_of(format), " cannot; mend it, or list the layer in skip");
  const std::string name(name_of(format));
  return {{name + "_codes", packed.codes()},
          {name + "_scales", packed.scales().view(format == Format::q8_0 ? at::kShort : at::kInt)}};
}

/// Whether `part` is whole words of `name`, as "mlp" and "0.mlp" are of "layers.0.mlp.up".
bool is_in_name(std::string_view part, std::string_view name) {
  return c10::str(".", name, ".").find(c10::str(".", part, ".")) != std::string::npos;
}

void check_skip(const std::vector<ModuleInfo>& modules, const std::string& part) {
  std::vector<std::string_view> names;
  for (const ModuleInfo& module : modules) {
    if (is_in_name(part, module.name)) return;
    const std::string_view name = module.name;
    names.insert(names.end(), {name, name.substr(name.rfind('.') + 1)});
  }
  TORCH_CHECK_VALUE(false, "skip names '", part,
                    "', but the model has no such module; did you mean '", nearest(part, names),
                    "'?");
}

}  // namespace

bool holds_codes(std::string_view name, const at::Tensor& buffer) {
  return name.ends_with("_codes") && buffer.element_size() == 1;
}

Conversions plan_conversions(const std::vector<ModuleInfo>& modules, Format format,
                             const std::vector<std::string>& skip) {
  for (const std::string& part : skip) check_skip(modules, part);
  std::unordered_set<const c10::TensorImpl*> kept;
  for (const ModuleInfo& module : modules) {
    const bool is_skipped =
        std::ranges::any_of(skip, [&](const auto& part) { return is_in_name(part, module.name); });
    for (const at::Tensor& tensor : module.tensors) {
      if (is_skipped || tensor.requires_grad() || !tensor.is_same(module.weight)) {
        kept.insert(tensor.unsafeGetTensorImpl());
      }
    }
  }

  Conversions conversions;
  std::unordered_map<const c10::TensorImpl*, NamedTensors> packed;
  for (size_t index = 0; index < modules.size(); ++index) {
    const auto& [name, tensors, weight] = modules[index];
    if (!weight.defined() || kept.contains(weight.unsafeGetTensorImpl())) continue;
    NamedTensors& buffers = packed[weight.unsafeGetTensorImpl()];
    if (buffers.empty()) buffers = buffers_for(name, weight, format);
    conversions.emplace_back(index, buffers);
  }
  TORCH_CHECK_VALUE(!conversions.empty(),
                    "the model has no frozen linear layer left to quantise; first call "
                    "requires_grad_(False) on the weights that are not to be trained");
  return conversions;
}

Quantized weight_in(Format format, const at::Tensor& codes, const at::Tensor& scale_bits,
                    at::IntArrayRef shape) {
  return {format, codes, scale_bits.view(format == Format::q8_0 ? at::kHalf : at::kFloat), shape};
}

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
