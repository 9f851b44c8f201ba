#include <ATen/ops/where.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>
#include <unordered_set>
#include <vector>

#include "stoker/core/tensors.h"
#include "stoker/core/text.h"
#include "stoker/precision.h"

namespace stoker {
namespace {

struct Spellings {
  c10::ScalarType type;
  std::vector<std::string_view> names;  ///< The first is Stoker's own.
};

const std::vector<Spellings>& spellings() {
  static const std::vector<Spellings> all{
      {at::kFloat, {"fp32", "f32", "float32", "float", "single"}},
      {at::kBFloat16, {"bf16", "bfloat16"}},
      {at::kHalf, {"fp16", "f16", "float16", "half"}},
      {at::kFloat8_e4m3fn,
       {"f8_e4m3", "fp8_e4m3", "float8_e4m3", "f8_e4m3fn", "fp8_e4m3fn", "float8_e4m3fn", "e4m3",
        "e4m3fn", "f8", "fp8", "float8"}},
      {at::kFloat8_e5m2, {"f8_e5m2", "fp8_e5m2", "float8_e5m2", "e5m2"}},
      {at::kDouble, {"fp64", "f64", "float64", "double"}}};
  return all;
}

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kSpaces = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kSpaces), text.size()));
  return text.substr(0, text.find_last_not_of(kSpaces) + 1);
}

size_t key_number(std::string_view given) {
  constexpr std::array<std::string_view, 3> kKeys{"params", "compute", "output"};
  const std::string key = lower_case(given);
  for (size_t i = 0; i < kKeys.size(); ++i) {
    if (key == kKeys[i] || key == kKeys[i].substr(0, 1)) return i;
  }
  refuse_name("policy key", given, kKeys);
}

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

c10::ScalarType dtype_named(std::string_view name) {
  std::string plain = plain_name(trimmed(name));
  if (plain.starts_with("torch.")) plain.erase(0, plain.find('.') + 1);
  std::vector<std::string_view> known;
  for (const auto& [type, names] : spellings()) {
    if (std::ranges::count(names, plain, plain_name) > 0) return type;
    known.push_back(names.front());
  }
  refuse_name("dtype", name, known);
}

std::string dtype_name(c10::ScalarType type) {
  const auto found = std::ranges::find(spellings(), type, &Spellings::type);
  return std::string(found == spellings().end() ? c10::toString(type) : found->names.front());
}

Policy Policy::from_string(std::string_view text) {
  if (text.find('=') == std::string_view::npos) {
    const c10::ScalarType type = dtype_named(text);
    return {type, type, type};
  }
  std::array<std::optional<c10::ScalarType>, 3> given;
  for (size_t start = 0; start < text.size();) {
    const size_t end = std::min(text.find(',', start), text.size());
    const std::string_view part = trimmed(text.substr(start, end - start));
    start = end + 1;
    if (part.empty()) continue;
    const size_t equals = part.find('=');
    TORCH_CHECK_VALUE(equals != std::string_view::npos, "'", part, "' in the policy '", text,
                      "' has no key; write it as in 'p=f32,c=bf16,o=f32'");
    const std::string_view key = trimmed(part.substr(0, equals));
    std::optional<c10::ScalarType>& type = given[key_number(key)];
    TORCH_CHECK_VALUE(!type, "the policy '", text, "' gives '", key, "' twice; keep one");
    type = dtype_named(part.substr(equals + 1));
  }
  const c10::ScalarType params = given[0].value_or(at::kFloat);
  const c10::ScalarType compute = given[1].value_or(params);
  return {params, compute, given[2].value_or(compute)};
}

std::string Policy::text() const {
  return "p=" + dtype_name(param_dtype) + ",c=" + dtype_name(compute_dtype) +
         ",o=" + dtype_name(output_dtype);
}

c10::ScalarType Policy::result_dtype() const {
  return is_fp8(output_dtype) ? working_dtype() : output_dtype;
}

c10::ScalarType Policy::working_dtype() const {
  if (!is_fp8(compute_dtype)) return compute_dtype;
  return is_fp8(param_dtype) ? at::kFloat : param_dtype;
}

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
