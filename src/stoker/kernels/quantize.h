#pragma once

// Quantisation: to FP8 with one scale for a tensor, or with one for each block of values.

#include <array>
#include <cstdint>

#include "stoker/kernels/job.h"

namespace stoker::kernels {

inline constexpr float kMinFp8Amax = 1e-30F;  ///< Keeps a scale finite.

/// What takes a magnitude of `amax` to the largest that an 8-bit format has.
constexpr float fp8_scale(Format format, float amax) {
  return (format == Format::e4m3 ? 448.0F : 57344.0F) / (amax > kMinFp8Amax ? amax : kMinFp8Amax);
}

/// Scales `input` so that its largest magnitude is the largest of the output's 8-bit format, and
/// rounds. The codes times `*inverse_scale` stand for the input. If that is not finite,
/// `*inverse_scale` is NaN.
struct QuantiseToFp8 {
  int64_t size = 0;
  Array input;
  MutableArray output;
  float* inverse_scale = nullptr;

  template <Isa>
  void run() const;
};

/// A block is consecutive values. Blocks run on from row to row, and the last may be short.
enum class BlockFormat : std::uint8_t {
  q8_0,  ///< ggml's: 32 int8 codes and an fp16 scale.
  nf4,   ///< QLoRA's: 64 codes of 4 bits, the first of a pair in the high half, and an fp32 scale.
};

constexpr int64_t block_size(BlockFormat format) { return format == BlockFormat::q8_0 ? 32 : 64; }
constexpr int64_t codes_per_byte(BlockFormat format) { return format == BlockFormat::q8_0 ? 1 : 2; }
constexpr int64_t scale_bytes(BlockFormat format) { return format == BlockFormat::q8_0 ? 2 : 4; }

/// What NF4's codes stand for: quantiles of a normal distribution, with an exact zero.
inline constexpr std::array<float, 16> kNf4Levels{
    -1.0F,         -0.6961928F, -0.52507305F, -0.3949175F, -0.28444138F, -0.18477343F,
    -0.091050036F, 0.0F,        0.0795803F,   0.1609302F,  0.2461123F,   0.33791524F,
    0.44070983F,   0.562617F,   0.72295684F,  1.0F};

/// A value's code is the number of these that it is above.
inline constexpr std::array<float, 15> kNf4Bounds = [] {
  std::array<float, 15> bounds{};
  for (size_t i = 0; i < bounds.size(); ++i) bounds[i] = (kNf4Levels[i] + kNf4Levels[i + 1]) / 2;
  return bounds;
}();

/// The least that NF4 divides by, so that a block of zeros gives zeros.
inline constexpr float kNf4Floor = 1e-38F;

/// Quantised values in someone else's memory.
struct QuantizedBlocks {
  BlockFormat format;
  const void* codes;
  const void* scales;
};

/// A block with a value that is not finite gets a scale that is not finite.
struct QuantizeBlocks {
  int64_t size = 0;
  Array input;
  BlockFormat format;
  void* codes = nullptr;
  void* scales = nullptr;

  template <Isa>
  void run() const;
};

/// Writes `size` values, from number `first` on.
struct DequantizeBlocks {
  QuantizedBlocks input;
  int64_t first = 0;
  int64_t size = 0;
  MutableArray output;

  template <Isa>
  void run() const;
};

}  // namespace stoker::kernels
