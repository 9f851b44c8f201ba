// Each rounding here is the one that ggml or bitsandbytes makes, so that the bytes are theirs.

#include <algorithm>

#include "stoker/kernels/cpu/dequantize.h"
#include "stoker/kernels/quantize.h"
#include "stoker/kernels/threads.h"

namespace stoker::kernels {
namespace {

/// One block's values in registers, padded with zeros.
template <BlockFormat Kind>
struct BlockValues {
  static constexpr int64_t kSize = block_size(Kind);

  template <class Element>
  BlockValues(const Element* from, int64_t count) : size(count) {
    for_each_vector(0, size,
                    [&](int64_t i, int64_t lanes) { values[i / kLanes] = load(from + i, lanes); });
  }

  /// Magnitudes are compared by their bits, by which NaN is the largest.
  float largest_magnitude() const {
    const auto larger = [](Vec a, Vec b) { return bits_of(a) > bits_of(b) ? a : b; };
    Vec top{};
    for (const Vec value : values) top = larger(top, abs(value));
    return fold_lanes(top, larger);
  }

  std::array<Vec, kSize / kLanes> values{};
  int64_t size;
};

/// Ties go away from zero. What is not finite gives 0.
Words q8_0_codes(Vec scaled) {
  const Vec size = abs(scaled) < 128.0F ? abs(scaled) : Vec{};
  const Ints whole = __builtin_convertvector(size, Ints);
  const Ints rounded = size - __builtin_convertvector(whole, Vec) >= 0.5F ? whole + 1 : whole;
  return std::bit_cast<Words>(scaled < 0.0F ? -rounded : rounded) & 0xffU;
}

void encode(const BlockValues<BlockFormat::q8_0>& block, uint8_t* codes, void* scale) {
  const float unit = block.largest_magnitude() / 127;
  const uint16_t rounded_unit = F16::encode(splat(unit))[0];
  std::memcpy(scale, &rounded_unit, sizeof rounded_unit);
  const float inverse = unit == 0 ? 0 : 1 / unit;
  for_each_vector(0, block.size, [&](int64_t i, int64_t count) {
    store_codes(codes + i, q8_0_codes(block.values[i / kLanes] * inverse), count);
  });
}

Words nf4_codes(Vec scaled) {
  Words codes{};
#pragma GCC unroll 16
  for (const float bound : kNf4Bounds) codes = scaled <= bound ? codes : codes + 1;
  return codes;
}

void encode(const BlockValues<BlockFormat::nf4>& block, uint8_t* codes, void* scale) {
  using Pairs [[gnu::vector_size(kLanes * 4)]] = uint64_t;
  using Bytes [[gnu::vector_size(kLanes / 2)]] = uint8_t;
  const bool is_whole = block.size == block.kSize;
  const float top = block.largest_magnitude();
  const float divisor = std::max(top, kNf4Floor);
  *static_cast<float*>(scale) = is_whole ? top : divisor;
  for_each_vector(0, block.size, [&](int64_t i, int64_t count) {
    const Vec value = block.values[i / kLanes];
    const auto pairs =
        std::bit_cast<Pairs>(nf4_codes(is_whole ? value * (1 / divisor) : value / divisor));
    const Bytes bytes = __builtin_convertvector(pairs << 4 | pairs >> 32, Bytes);
    std::memcpy(codes + i / 2, &bytes, divide_up(count, 2));
  });
}

template <BlockFormat Kind, class Element>
[[gnu::flatten]] void quantize(const QuantizeBlocks& job, int64_t begin, int64_t end) {
  constexpr int64_t kSize = block_size(Kind);
  const auto encode_block = [&](int64_t i, int64_t count) {
    encode(BlockValues<Kind>(job.input.as<Element>() + i, count),
           static_cast<uint8_t*>(job.codes) + i / codes_per_byte(Kind),
           static_cast<char*>(job.scales) + i / kSize * scale_bytes(Kind));
  };
  for (; begin + kSize <= end; begin += kSize) encode_block(begin, kSize);
  if (begin < end) encode_block(begin, end - begin);
}

template <class Pointer, class Element>
[[gnu::flatten]] void dequantize(Pointer from, int64_t size, Element* to) {
  for_each_vector(0, size,
                  [=](int64_t i, int64_t count) { store(to + i, load(from + i, count), count); });
}

}  // namespace

template <>
void QuantizeBlocks::run<kIsa>() const {
  static_assert(kElementsPerTask % block_size(BlockFormat::nf4) == 0);
  parallel_for(size, kElementsPerTask, [&](int64_t begin, int64_t end) {
    with_float_or_half(input.format, [&]<class Element> {
      format == BlockFormat::q8_0 ? quantize<BlockFormat::q8_0, Element>(*this, begin, end)
                                  : quantize<BlockFormat::nf4, Element>(*this, begin, end);
    });
  });
}

template <>
void DequantizeBlocks::run<kIsa>() const {
  parallel_for(size, kElementsPerTask, [&](int64_t begin, int64_t end) {
    with_dequantizer(input, first + begin, [&](auto from) {
      with_float_or_half(output.format, [&]<class Element> {
        dequantize(from, end - begin, output.as<Element>() + begin);
      });
    });
  });
}

}  // namespace stoker::kernels
