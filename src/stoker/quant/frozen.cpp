#include "stoker/quant/frozen.h"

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

bool is_in_name(std::string_view part, std::string_view name) {
  return c10::str(".", name, ".").find(c10::str(".", part, ".")) != std::string::npos;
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

}  // namespace stoker::quant
