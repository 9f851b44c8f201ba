#pragma once

// Reads quantised blocks as if through a pointer to floats, from any position.

#include "stoker/kernels/cpu/formats.h"
#include "stoker/kernels/matrix.h"
#include "stoker/kernels/quantize.h"

namespace stoker::kernels::inline STOKER_ISA {

template <BlockFormat Kind>
struct DequantizingPointer {
  DequantizingPointer operator+(int64_t count) const { return {codes, scales, index + count}; }

  const uint8_t* codes;
  const void* scales;
  uint64_t index;
};

inline Vec splat_scale(DequantizingPointer<BlockFormat::q8_0> at) {
  const uint16_t code = static_cast<const uint16_t*>(at.scales)[at.index / 32];
  using Halves [[gnu::vector_size(kLanes * 2)]] = uint16_t;
  return F16::unpack(std::bit_cast<F16::Packed>(Halves{} + code));
}

inline Vec splat_scale(DequantizingPointer<BlockFormat::nf4> at) {
  return splat(static_cast<const float*>(at.scales)[at.index / 64]);
}

inline Vec load_unscaled(DequantizingPointer<BlockFormat::q8_0> from, int64_t count) {
  const Ints codes = std::bit_cast<Ints>(load_codes(from.codes + from.index, count) << 24) >> 24;
  return __builtin_convertvector(codes, Vec);
}

/// `count` <= 16 codes, the first in the top four bits. No byte beyond the last of them is read.
inline uint64_t load_nibbles(DequantizingPointer<BlockFormat::nf4> from, int64_t count) {
  const uint8_t* bytes = from.codes + from.index / 2;
  const bool starts_low = from.index % 2 != 0;
  const int64_t pairs = divide_up(count - starts_low, 2);
  uint64_t word = 0;
  if (count == kLanes) {
    std::memcpy(&word, bytes + starts_low, kLanes / 2);
  } else {
    for (int64_t i = 0; i < pairs; ++i) word |= uint64_t{bytes[starts_low + i]} << 8 * i;
  }
  word = __builtin_bswap64(word);
  return starts_low ? uint64_t{bytes[0]} << 60 | word >> 4 : word;
}

/// Only the low four bits of a lane count.
inline Vec nf4_levels(Words codes) {
  const float* levels = kNf4Levels.data();
#ifdef STOKER_AVX512
  return _mm512_maskz_permutexvar_ps(0xffff, std::bit_cast<__m512i>(codes), load(levels));
#elif defined(STOKER_AVX2)
  const auto low_bits = std::bit_cast<__m256i>(codes);
  return _mm256_blendv_ps(_mm256_permutevar8x32_ps(load(levels), low_bits),
                          _mm256_permutevar8x32_ps(load(levels + 8), low_bits),
                          from_bits(codes << 28));
#else
  Vec values{};
  for (int lane = 0; lane < kLanes; ++lane) values[lane] = levels[codes[lane] % 16];
  return values;
#endif
}

inline Vec load_unscaled(DequantizingPointer<BlockFormat::nf4> from, int64_t count) {
  const uint64_t nibbles = load_nibbles(from, count);
  const Words eights = first_lanes(8) ? Words{} + static_cast<uint32_t>(nibbles >> 32)
                                      : Words{} + static_cast<uint32_t>(nibbles);
  return nf4_levels(eights >> (28 - 4 * (std::bit_cast<Words>(lane_numbers()) % 8)));
}

/// Loads `count` <= kLanes values, of one block or two, and zeroes the other lanes.
template <BlockFormat Kind>
[[gnu::always_inline]] inline Vec load(DequantizingPointer<Kind> from, int64_t count) {
  const int64_t in_first = block_size(Kind) - from.index % block_size(Kind);
  Vec scales = splat_scale(from);
  if (in_first < count) scales = first_lanes(in_first) ? scales : splat_scale(from + in_first);
  return pad(load_unscaled(from, count) * scales, count, 0);
}

/// Calls `work(pointer)` with such a pointer at value number `index`.
template <class Work>
void with_dequantizer(const QuantizedBlocks& blocks, uint64_t index, const Work& work) {
  const auto* codes = static_cast<const uint8_t*>(blocks.codes);
  blocks.format == BlockFormat::q8_0
      ? work(DequantizingPointer<BlockFormat::q8_0>{codes, blocks.scales, index})
      : work(DequantizingPointer<BlockFormat::nf4>{codes, blocks.scales, index});
}

/// Calls `work(start)` with a plain or a dequantizing pointer to the matrix's first value.
template <class Work>
void with_reader(const Operand& matrix, const Work& work) {
  if (matrix.blocks) return with_dequantizer(*matrix.blocks, matrix.first, work);
  with_any_element(matrix.values.format, [&]<class Element> { work(matrix.values.as<Element>()); });
}

}  // namespace stoker::kernels::inline STOKER_ISA
