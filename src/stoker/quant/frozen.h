#pragma once

// Which layers `quantize_frozen` converts and what they keep, in either language.

#include <string>
#include <vector>

#include "stoker/quantization.h"

namespace stoker::quant {

/// A module of a model, under one of its names.
struct ModuleInfo {
  std::string name;
  std::vector<at::Tensor> tensors;  ///< Its own parameters and buffers.
  at::Tensor weight;                ///< Defined if it is a linear layer that can be converted.
};

/// The modules to convert, by index, each with the buffers that take its weight's place.
using Conversions = std::vector<std::pair<size_t, NamedTensors>>;

/// Quantises the frozen weights of `modules`, and changes nothing. A weight is left alone if it is
/// held inside a module that `skip` names, or by anything but a linear layer, since it would live
/// on beside its codes. Layers that share a weight share its buffers.
///
/// The buffers are "nf4_codes" and "nf4_scales", say. The scales are integers of the same bits, so
/// that casting the model cannot round them.
Conversions plan_conversions(const std::vector<ModuleInfo>& modules, Format format,
                             const std::vector<std::string>& skip);

/// Whether a model's buffer is the codes of a quantised weight.
bool holds_codes(std::string_view name, const at::Tensor& buffer);

/// The weight that a layer's two buffers hold.
Quantized weight_in(Format format, const at::Tensor& codes, const at::Tensor& scale_bits,
                    at::IntArrayRef shape);

}  // namespace stoker::quant
