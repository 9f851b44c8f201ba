#pragma once

#include <c10/core/ScalarType.h>

#include <string>
#include <string_view>

namespace stoker {

/// Accepts any letter case and any usual spelling. Throws c10::ValueError with the nearest name.
c10::ScalarType dtype_named(std::string_view name);

/// "fp32", "bf16", "f8_e4m3" and so on.
std::string dtype_name(c10::ScalarType type);

/// The types that weights are kept in, that arithmetic is done in, and that results are given in.
struct Policy {
  c10::ScalarType param_dtype = c10::kFloat;
  c10::ScalarType compute_dtype = c10::kFloat;
  c10::ScalarType output_dtype = c10::kFloat;

  /// Reads "p=f32,c=bf16,o=f32", or one type for all three. The keys may be spelt out as params,
  /// compute and output. Params default to f32, compute to params, and output to compute.
  static Policy from_string(std::string_view text);
  std::string text() const;

  /// The type of activations. FP8 exists only inside linear layers, with its scale.
  c10::ScalarType working_dtype() const;

  /// The type that a model's results are given in: for the same reason, never FP8.
  c10::ScalarType result_dtype() const;

  bool operator==(const Policy&) const = default;
};

}  // namespace stoker
