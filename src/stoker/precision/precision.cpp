#include "stoker/precision.h"

#include <algorithm>
#include <map>

#include "stoker/core/tensors.h"
#include "stoker/core/text.h"
#include "stoker/runtime/cuda.h"
#include "stoker/runtime/kernel_choice.h"

namespace stoker {
namespace {

std::vector<std::string> entries_of(const OptionValue& dtype) {
  if (dtype == OptionValue()) return {"fp32"};  // Which leaves the model its own types.
  if (const auto* name = std::get_if<std::string>(&dtype)) return {*name};
  const auto* names = std::get_if<std::vector<std::string>>(&dtype);
  TORCH_CHECK_VALUE(
      names && !names->empty(),
      "dtype must be a name such as 'bf16', a policy such as 'p=f32,c=bf16', or a list "
      "of them, but got ",
      to_text(dtype));
  return *names;
}

bool is_auto(const std::string& entry) { return plain_name(entry) == "auto"; }
bool is_policy(const std::string& entry) { return entry.find('=') != std::string::npos; }

constexpr int kAmpere = 80;
constexpr int kAda = 89;

bool has_instructions(at::Device device, at::ScalarType type) {
  if (is_fp8(type)) return runtime::cuda_capability(device) >= kAda;
  if (!is_half(type)) return true;
  if (device.is_cpu()) {
    return type == at::kBFloat16 ? has_bf16(runtime::tile_isa())
                                 : runtime::is_native_in_torch(type);
  }
  return type == at::kHalf || runtime::cuda_capability(device).value_or(kAmpere) >= kAmpere;
}

/// Whether 16-bit matmuls would gain more than their casts cost. A small model's never do. Without
/// AMX, nor do convolutions, where fp32 has Winograd.
bool gains_from_bf16_on_cpu(const Model& model) {
  constexpr int64_t kFewestWeights = int64_t{1} << 20;
  int64_t in_matrices = 0;
  int64_t in_filters = 0;
  for (const auto& [name, weight] : model.parameters()) {
    if (weight.dim() >= 2) (weight.dim() == 2 ? in_matrices : in_filters) += weight.numel();
  }
  const Isa isa = runtime::tile_isa();
  return has_bf16(isa) && in_matrices + in_filters >= kFewestWeights &&
         (has_amx(isa) || in_matrices >= 4 * in_filters);
}

at::ScalarType fastest_type(const Model& model, at::Device device) {
  if (device.is_cuda() || runtime::cuda_capability(device)) {
    return has_instructions(device, at::kBFloat16) ? at::kBFloat16 : at::kHalf;
  }
  return device.is_cpu() && gains_from_bf16_on_cpu(model) ? at::kBFloat16 : at::kFloat;
}

/// fp32, unless some trainable weight is of another floating-point type.
at::ScalarType weight_type(const Model& model) {
  for (const auto& [name, weight] : model.parameters()) {
    if (weight.requires_grad() && weight.is_floating_point() && weight.scalar_type() != at::kFloat)
      return weight.scalar_type();
  }
  return at::kFloat;
}

Policy policy_of(const std::string& entry, const Model& model, at::Device device) {
  if (is_policy(entry)) return Policy::from_string(entry);
  const at::ScalarType weights = weight_type(model);
  const at::ScalarType named = is_auto(entry) ? fastest_type(model, device) : dtype_named(entry);
  const bool is_models_own = weights != at::kFloat && (is_auto(entry) || named == at::kFloat);
  return {weights, is_models_own ? weights : named};
}

/// Why the policy cannot train, if it cannot.
std::optional<std::string> obstacle(const Policy& policy, at::Device device) {
  const at::ScalarType weights = policy.param_dtype;
  const at::ScalarType compute = policy.compute_dtype;
  if (is_fp8(weights)) return "FP8 weights cannot be trained; ask for 'p=f32,c=f8_e4m3'";
  if (is_fp8(compute) && !device.is_cpu()) {
    if (!has_instructions(device, compute)) {
      return "FP8 needs an NVIDIA GPU of capability 8.9 or later; ask for 'bf16'";
    }
    if (compute != at::kFloat8_e4m3fn)
      return "a GPU has no product of two e5m2 matrices; ask for 'f8_e4m3'";
  }
  if (compute == weights || (is_fp8(compute) && weights != at::kDouble) ||
      (is_half(compute) && weights == at::kFloat)) {
    return std::nullopt;
  }
  return c10::str(dtype_name(weights), " weights cannot be computed with in ", dtype_name(compute),
                  "; ask for 'p=", compute == at::kDouble ? "fp64" : "fp32",
                  ",c=", dtype_name(compute), "'");
}

/// "bf16 (99%) and fp32 (1%)", or nothing if the floating-point weights are of one type.
std::optional<std::string> mixed_types(const Model& model) {
  std::map<at::ScalarType, int64_t> sizes;
  int64_t total = 0;
  for (const auto& [name, weight] : model.parameters()) {
    if (!weight.is_floating_point() || weight.numel() == 0) continue;
    sizes[weight.scalar_type()] += weight.numel();
    total += weight.numel();
  }
  if (sizes.size() < 2) return std::nullopt;
  std::vector<std::string> shares;
  for (const auto& [type, size] : sizes) {
    const int64_t percent = std::clamp<int64_t>((200 * size + total) / (2 * total), 1, 99);
    shares.push_back(c10::str(dtype_name(type), " (", percent, "%)"));
  }
  return c10::Join(" and ", shares);
}

std::string describe(const Policy& policy, const std::optional<std::string>& mixed,
                     at::Device device) {
  const at::ScalarType compute = policy.compute_dtype;
  std::string text = dtype_name(compute);
  if (is_fp8(compute)) text += " in linear layers";
  if (!has_instructions(device, compute)) text += " (emulated)";
  if (mixed) return text + ", with weights in " + *mixed;
  if (compute != at::kFloat) text += ", with " + dtype_name(policy.param_dtype) + " weights";
  return text;
}

Precision precision_of(const std::string& entry, const Policy& policy, const Model& model,
                       at::Device device) {
  const at::ScalarType working = policy.working_dtype();
  const std::optional<std::string> mixed = is_policy(entry) ? std::nullopt : mixed_types(model);
  Precision precision{.coarsest = policy.compute_dtype,
                      .needs_loss_scale = working == at::kHalf,
                      .description = describe(policy, mixed, device)};
  if (is_fp8(policy.compute_dtype)) precision.fp8 = policy.compute_dtype;
  if (is_policy(entry)) {
    precision.weights = policy.param_dtype;
    if (policy.param_dtype == at::kDouble) precision.inputs = policy.param_dtype;
    precision.output = policy.result_dtype();
  }
  // A model that its user has cast is left to its own types, unless one is asked for.
  const bool is_asked_for =
      is_policy(entry) || (!is_auto(entry) && dtype_named(entry) != at::kFloat);
  if (is_half(working) && (is_asked_for || policy.param_dtype == at::kFloat)) {
    precision.autocast = working;
  }
  return precision;
}

}  // namespace

at::Tensor Precision::cast_output(const at::Tensor& tensor) const {
  return output && tensor.is_floating_point() && tensor.dim() > 0 ? tensor.to(*output) : tensor;
}

void Precision::allow_tf32(at::Device device) {
  if (coarsest != at::kFloat || runtime::cuda_capability(device) < kAmpere) return;
  coarsest = at::kHalf;  // It has as many digits.
  description += ", with TF32 products";
}

bool Precision::asks_for_speed(const OptionValue& dtype) {
  return std::ranges::any_of(entries_of(dtype), [](const std::string& entry) {
    return is_auto(entry) || c10::elementSize(Policy::from_string(entry).compute_dtype) < 4;
  });
}

void Precision::check(const OptionValue& dtype) {
  for (const std::string& entry : entries_of(dtype)) {
    if (!is_auto(entry)) Policy::from_string(entry);
  }
}

Precision Precision::choose(const OptionValue& dtype, const Model& model, at::Device device) {
  const std::vector<std::string> entries = entries_of(dtype);
  for (const bool natively : {true, false}) {
    for (const std::string& entry : entries) {
      const Policy policy = policy_of(entry, model, device);
      if (!obstacle(policy, device) &&
          (!natively || has_instructions(device, policy.compute_dtype))) {
        Precision precision = precision_of(entry, policy, model, device);
        if (dtype == OptionValue() && policy.compute_dtype == at::kFloat) {
          if (const at::ScalarType fastest = fastest_type(model, device); fastest != at::kFloat) {
            precision.faster = fastest;
          }
        }
        return precision;
      }
    }
  }
  TORCH_CHECK_VALUE(false, "dtype=", to_text(dtype), " cannot be used: ",
                    obstacle(policy_of(entries[0], model, device), device).value_or(""));
}

}  // namespace stoker
