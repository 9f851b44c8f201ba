#include <ATen/ops/where.h>

#include <cmath>
#include <unordered_set>

#include "stoker/core/tensors.h"
#include "stoker/precision.h"

namespace stoker {
namespace {

at::Tensor cast(const at::Tensor& tensor, at::ScalarType type) {
  if (!tensor.is_floating_point() || tensor.scalar_type() == type) return tensor;
  if (!is_fp8(type)) return tensor.to(type);
  // torch's own cast hides an infinity or invents one, depending on the type and the release.
  const double limit = type == at::kFloat8_e4m3fn ? 448 : 57344;
  const at::Tensor wide = widened(tensor);
  return at::where(wide.isfinite(), wide.clamp(-limit, limit), NAN).to(type);
}

std::string module_of(const std::string& name) { return name.substr(0, name.rfind('.') + 1); }

}  // namespace

Tree tree::tree_cast(const Tree& tree, at::ScalarType type) {
  return tree.map([=](const at::Tensor& tensor) { return cast(tensor, type); });
}

void cast_weights(const Model& model, at::ScalarType type) {
  const auto convert = [=](const at::Tensor& tensor) {
    if (!tensor.is_floating_point() || tensor.scalar_type() == type) return;
    tensor.mutable_grad().reset();
    tensor.set_data(cast(tensor.detach(), type));
  };
  const bool is_low_precision = c10::elementSize(type) < 4;
  const NamedTensors parameters = model.parameters();
  std::unordered_set<std::string> norms;
  for (const auto& [name, parameter] : parameters) {
    if (is_low_precision && name == module_of(name) + "weight" && parameter.dim() == 1)
      norms.insert(module_of(name));
  }
  for (const auto& [name, parameter] : parameters) {
    if (!norms.contains(module_of(name))) convert(parameter);
  }
  for (const auto& named : is_low_precision ? NamedTensors() : model.buffers())
    convert(named.second);
}

}  // namespace stoker
