#pragma once

// `load` and `store` for the low-precision formats. A store rounds to nearest even.

#include "stoker/kernels/cpu/simd.h"
#include "stoker/kernels/job.h"

namespace stoker::kernels::inline STOKER_ISA {

inline Words bits_of(Vec value) { return std::bit_cast<Words>(value); }
inline Vec from_bits(Words bits) { return std::bit_cast<Vec>(bits); }

/// Loads `count` <= kLanes codes of 8 or 16 bits, one to a lane, and zeroes the other lanes.
template <class Code>
Words load_codes(const Code* from, int64_t count) {
#ifdef STOKER_AVX512
  const auto lanes = static_cast<__mmask16>((1U << count) - 1);
  if constexpr (sizeof(Code) == 2) {
    return std::bit_cast<Words>(
        _mm512_maskz_cvtepu16_epi32(0xffff, _mm256_maskz_loadu_epi16(lanes, from)));
  } else {
    return std::bit_cast<Words>(
        _mm512_maskz_cvtepu8_epi32(0xffff, _mm_maskz_loadu_epi8(lanes, from)));
  }
#else
#ifdef STOKER_AVX2
  if (count == kLanes) {
    const auto* packed = reinterpret_cast<const __m128i*>(from);
    return std::bit_cast<Words>(sizeof(Code) == 2 ? _mm256_cvtepu16_epi32(_mm_loadu_si128(packed))
                                                  : _mm256_cvtepu8_epi32(_mm_loadl_epi64(packed)));
  }
#endif
  Words codes{};
  for (int64_t lane = 0; lane < count; ++lane) codes[lane] = from[lane];
  return codes;
#endif
}

/// Each lane must fit a `Code`.
template <class Code>
void store_codes(Code* to, Words codes, int64_t count) {
#ifdef STOKER_AVX512
  const auto lanes = static_cast<__mmask16>((1U << count) - 1);
  const auto wide = std::bit_cast<__m512i>(codes);
  if constexpr (sizeof(Code) == 2) {
    _mm256_mask_storeu_epi16(to, lanes, _mm512_maskz_cvtepi32_epi16(0xffff, wide));
  } else {
    _mm_mask_storeu_epi8(to, lanes, _mm512_maskz_cvtepi32_epi8(0xffff, wide));
  }
#else
#ifdef STOKER_AVX2
  if (count == kLanes) {
    const auto wide = std::bit_cast<__m256i>(codes);
    __m128i packed =
        _mm_packus_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
    if constexpr (sizeof(Code) == 1) packed = _mm_packus_epi16(packed, packed);
    std::memcpy(to, &packed, kLanes * sizeof(Code));
    return;
  }
#endif
  for (int64_t lane = 0; lane < count; ++lane) to[lane] = static_cast<Code>(codes[lane]);
#endif
}

struct Bf16 {
  using Code = uint16_t;

  static Vec decode(Words codes) { return from_bits(codes << 16); }
  static Words encode(Vec value) { return bits_of(round(value)) >> 16; }

  static Vec round(Vec value) {
    const Words bits = bits_of(value);
    // NOLINTNEXTLINE(misc-redundant-expression): NaN, whose payload the carry could clear.
    const Words up = value != value ? bits | 0x400000U : bits + 0x7fffU + (bits >> 16 & 1U);
    return from_bits(up & 0xffff0000U);
  }

  Code code;
};

/// A float with a narrower exponent than fp32's. Magnitudes from `Special` up are infinity and NaN,
/// or NaN alone.
template <class CodeType, int MantissaBits, uint32_t Special>
struct SmallFloat {
  using Code = CodeType;

  static constexpr int kSignBit = 8 * sizeof(Code) - 1;
  static constexpr int kDropped = 23 - MantissaBits;
  static constexpr uint32_t kBias = (1U << (kSignBit - MantissaBits - 1)) - 1;
  static constexpr uint32_t kRebias = (127 - kBias) << 23;
  static constexpr uint32_t kMagnitude = (1U << kSignBit) - 1;
  static constexpr float kSmallestNormal = std::bit_cast<float>(kRebias + (1U << 23));

  static Vec decode(Words codes) {
    const Ints magnitude = std::bit_cast<Ints>(codes & kMagnitude);
    const Words moved = (codes & kMagnitude) << kDropped;
    const Vec subnormal = from_bits(moved + kRebias + (1U << 23)) - kSmallestNormal;
    const Vec finite = magnitude < (1 << MantissaBits) ? subnormal : from_bits(moved + kRebias);
    const Words size = magnitude < int32_t{Special} ? bits_of(finite) : moved | 0x7f800000U;
    return from_bits(size | codes >> kSignBit << 31);
  }

  static Words encode(Vec value) {
    // Adding this float leaves a subnormal's rounded code in the low bits.
    constexpr float kAligner = kSmallestNormal * (1 << kDropped);
    const Vec size = abs(value);
    const Words bits = bits_of(size);
    const Words normal =
        (bits - kRebias + ((1U << (kDropped - 1)) - 1) + (bits >> kDropped & 1U)) >> kDropped;
    Words codes = size < kSmallestNormal
                      ? bits_of(size + kAligner) - std::bit_cast<uint32_t>(kAligner)
                      : normal;
    codes = codes < Special ? codes : Words{} + Special;
    codes = bits > 0x7f800000U ? Words{} + kMagnitude : codes;
    return codes | bits_of(value) >> 31 << kSignBit;
  }

  Code code;
};

using E4M3 = SmallFloat<uint8_t, 3, 0x7f>;
using E5M2 = SmallFloat<uint8_t, 2, 0x7c>;

struct F16 : SmallFloat<uint16_t, 10, 0x7c00> {
#ifdef STOKER_AVX512
  using Packed = __m256i;
  static Vec unpack(Packed codes) { return _mm512_maskz_cvtph_ps(0xffff, codes); }
  static Packed pack(Vec value) { return _mm512_maskz_cvtps_ph(0xffff, value, 0); }
#elif defined(STOKER_AVX2)
  using Packed = __m128i;
  static Vec unpack(Packed codes) { return _mm256_cvtph_ps(codes); }
  static Packed pack(Vec value) { return _mm256_cvtps_ph(value, 0); }
#else
  using Packed [[gnu::vector_size(kLanes * 2)]] = uint16_t;
  static Vec unpack(Packed codes) { return decode(__builtin_convertvector(codes, Words)); }
  static Packed pack(Vec value) { return __builtin_convertvector(encode(value), Packed); }
#endif

  static Vec round(Vec value) { return unpack(pack(value)); }
};

template <class LowPrecision>
struct RoundedTo {
  float value;
};

template <class LowPrecision>
  requires requires { typename LowPrecision::Code; }
[[gnu::always_inline]] inline Vec load(const LowPrecision* from, int64_t count) {
  if constexpr (std::is_same_v<LowPrecision, F16>) {
    if (count == kLanes) {
      F16::Packed codes;
      std::memcpy(&codes, from, sizeof codes);
      return F16::unpack(codes);
    }
  }
  return LowPrecision::decode(load_codes(&from->code, count));
}

template <class LowPrecision>
[[gnu::always_inline]] inline Vec load(const RoundedTo<LowPrecision>* from, int64_t count) {
  return LowPrecision::round(load(&from->value, count));
}

template <class LowPrecision>
  requires requires { typename LowPrecision::Code; }
[[gnu::always_inline]] inline void store(LowPrecision* to, Vec value, int64_t count) {
  if constexpr (std::is_same_v<LowPrecision, F16>) {
    if (count == kLanes) {
      const F16::Packed codes = F16::pack(value);
      std::memcpy(&to->code, &codes, sizeof codes);
      return;
    }
  }
  store_codes(&to->code, LowPrecision::encode(value), count);
}

/// Calls `work.template operator()<Element>()` for a format that is f32, bf16 or f16.
template <class Work>
auto with_float_or_half(Format format, const Work& work) {
  if (format == Format::bf16) return work.template operator()<Bf16>();
  if (format == Format::f16) return work.template operator()<F16>();
  return work.template operator()<float>();
}

/// The same for any format.
template <class Work>
void with_any_element(Format format, const Work& work) {
  switch (format) {
    case Format::e4m3: return work.template operator()<E4M3>();
    case Format::e5m2: return work.template operator()<E5M2>();
    case Format::f32_as_bf16: return work.template operator()<RoundedTo<Bf16>>();
    case Format::f32_as_f16: return work.template operator()<RoundedTo<F16>>();
    default: return with_float_or_half(format, work);
  }
}

template <class From, class To>
void convert(const From* from, int64_t size, To* to) {
  for_each_vector(0, size,
                  [=](int64_t i, int64_t count) { store(to + i, load(from + i, count), count); });
}

}  // namespace stoker::kernels::inline STOKER_ISA
