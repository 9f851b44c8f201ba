#pragma once

// The update's inner loop. It is bound by memory, so it stores only what has changed: the moments
// of a row that has never had a gradient are read, and no more.

#include <array>

#include "stoker/kernels/cpu/formats.h"
#include "stoker/kernels/cpu/simd.h"
#include "stoker/kernels/low_precision_state.h"
#include "stoker/kernels/sum_by_index.h"
#include "stoker/kernels/update.h"

namespace stoker::kernels::inline STOKER_ISA {

/// A run of a target's elements, all in fp32. Absent arrays are null.
struct UpdateRun {
  int64_t size = 0;
  float* weight = nullptr;
  const float* gradient = nullptr;
  const uint8_t* live_blocks = nullptr;
  std::array<float*, rules::kMaxStates> state{};
  float* average = nullptr;
};

using Doubles [[gnu::vector_size(sizeof(Vec))]] = double;

inline Doubles sqrt(Doubles value) {
#ifdef STOKER_AVX512
  return _mm512_maskz_sqrt_pd(0xff, value);
#elif defined(STOKER_AVX2)
  return _mm256_sqrt_pd(value);
#else
  return Doubles{std::sqrt(value[0]), std::sqrt(value[1])};
#endif
}

template <class Vector>
struct MathOn {
  using Real = float;
  using Value = Vector;

  static Value root(Value value) { return sqrt(value); }
  static Value max(Value a, Value b) { return a > b ? a : b; }
  static Value sign(Value value) {
    return value > 0.0F ? Value{} + 1.0F : value < 0.0F ? Value{} - 1.0F : value;
  }
};

using VectorMath = MathOn<Vec>;
using WideMath = MathOn<Doubles>;

inline bool has_any_bit(Words words) {
#ifdef STOKER_AVX512
  return _mm512_test_epi32_mask(std::bit_cast<__m512i>(words), std::bit_cast<__m512i>(words)) != 0;
#elif defined(STOKER_AVX2)
  return _mm256_testz_si256(std::bit_cast<__m256i>(words), std::bit_cast<__m256i>(words)) == 0;
#else
  return (words[0] | words[1] | words[2] | words[3]) != 0;
#endif
}

inline void store_if_changed(float* to, Vec old, Vec value, int64_t count) {
  if (has_any_bit(std::bit_cast<Words>(old) ^ std::bit_cast<Words>(value))) store(to, value, count);
}

inline void update_average(float* average, Vec weight, float one_minus_decay, int64_t count) {
  const Vec old = load(average, count);
  store_if_changed(average, old, ema_update(old, weight, one_minus_decay), count);
}

/// The lanes that are not zero but under 2^-110, which times a learning rate may be subnormal.
inline Words tiny_lanes(Vec value) {
  constexpr uint32_t kLimit = (127U - 110U) << 23;
  return std::bit_cast<Words>(std::bit_cast<Words>(abs(value)) - 1U < kLimit);
}

using States = std::array<Vec, rules::kMaxStates>;

/// The momentum of a row that gets no gradient decays to a subnormal number and stays there, and
/// many CPUs multiply those a hundred times as slowly. In fp64 they are ordinary.
template <class Step>
void step_in_doubles(const Step& step, Vec& weight, Vec gradient, States& state) {
  using Half [[gnu::vector_size(sizeof(Vec) / 2)]] = float;
  const auto halves = [](Vec value) { return std::bit_cast<std::array<Half, 2>>(value); };
  std::array weights = halves(weight);
  std::array states{halves(state[0]), halves(state[1]), halves(state[2])};
#pragma GCC unroll 2
  for (int h = 0; h < 2; ++h) {
    const auto wide = [](Half half) { return __builtin_convertvector(half, Doubles); };
    Doubles wide_weight = wide(weights[h]);
    std::array wide_state{wide(states[0][h]), wide(states[1][h]), wide(states[2][h])};
    step(wide_weight, wide(halves(gradient)[h]), wide_state.data());
    weights[h] = __builtin_convertvector(wide_weight, Half);
#pragma GCC unroll 3
    for (int s = 0; s < rules::kMaxStates; ++s)
      states[s][h] = __builtin_convertvector(wide_state[s], Half);
  }
  weight = std::bit_cast<Vec>(weights);
  state = std::bit_cast<States>(states);
}

template <class Step, class WideStep>
[[gnu::flatten]] void step_run(const Step& given_step, const WideStep& wide_step,
                               const UpdateRun& given_run, const FusedUpdate& given_job) {
  constexpr int64_t kAhead = 256;
  // Stores through the pointers cannot alias copies, which therefore stay in registers.
  const Step step = given_step;
  const UpdateRun run = given_run;
  const FusedUpdate job = given_job;
  for_each_vector(0, run.size, [&](int64_t i, int64_t count) {
    const auto stream = [=](const float* array) {
      __builtin_prefetch(array + i + kAhead);
      return load(array + i, count);
    };
    const bool is_live = !run.live_blocks || run.live_blocks[i / kLiveBlock];
    const Vec gradient = (is_live ? stream(run.gradient) : Vec{}) * job.gradient_scale;
    const Vec old_weight = stream(run.weight);
    States old_state{};
    Words tiny{};
#pragma GCC unroll 3
    for (int s = 0; s < rules::kMaxStates; ++s) {
      if (!run.state[s]) continue;
      old_state[s] = stream(run.state[s]);
      tiny |= tiny_lanes(old_state[s]);
    }

    Vec weight = old_weight;
    States state = old_state;
    if (has_any_bit(tiny)) [[unlikely]] {
      step_in_doubles(wide_step, weight, gradient, state);
    } else {
      step(weight, gradient, state.data());
    }

#pragma GCC unroll 3
    for (int s = 0; s < rules::kMaxStates; ++s) {
      if (run.state[s]) store_if_changed(run.state[s] + i, old_state[s], state[s], count);
    }
    store_if_changed(run.weight + i, old_weight, weight, count);
    if (!run.average) return;
    __builtin_prefetch(run.average + i + kAhead);
    update_average(run.average + i, weight, job.one_minus_decay, count);
  });
}

/// The rounding noise of an array from element `first` on.
struct Noise {
  Words at(int64_t index) const {
    return noise_at(std::bit_cast<Words>(lane_numbers()) + static_cast<uint32_t>(first + index),
                    key);
  }

  uint32_t key;
  int64_t first;
};

/// Stores `size` values in 16 bits, with stochastic rounding.
template <class Half>
void store_stochastic(const float* values, int64_t size, Noise noise, Half* to) {
  for_each_vector(0, size, [=](int64_t i, int64_t count) {
    const Vec value = load(values + i, count);
    if constexpr (std::is_same_v<Half, Bf16>) {
      store_codes(&to[i].code, stochastic_bf16_code(value, noise.at(i)), count);
    } else {
      store(to + i, stochastic_f16(value, noise.at(i)), count);
    }
  });
}

template <bool Signed>
void unpack_block(const uint8_t* block, float* values) {
  uint16_t base = 0;
  std::memcpy(&base, block + kPackedBlock, sizeof base);
  for (int64_t i = 0; i < kPackedBlock; i += kLanes) {
    store(values + i, from_bits(unpacked(load_codes(block + i, kLanes), base, Signed)));
  }
}

/// Calls `meanwhile(index)` for each vector.
template <bool Signed>
void pack_block(const float* values, Noise noise, uint8_t* block, const auto meanwhile) {
  const auto magnitude = [=](int64_t i) { return std::bit_cast<Ints>(abs(load(values + i))); };
  const auto larger = [](Ints a, Ints b) { return a > b ? a : b; };
  Ints tops{};
  for (int64_t i = 0; i < kPackedBlock; i += 4 * kLanes) {
    tops = larger(tops, larger(larger(magnitude(i), magnitude(i + kLanes)),
                               larger(magnitude(i + 2 * kLanes), magnitude(i + 3 * kLanes))));
  }
  const auto top = std::bit_cast<int32_t>(fold_lanes(std::bit_cast<Vec>(tops), [&](Vec a, Vec b) {
    return std::bit_cast<Vec>(larger(std::bit_cast<Ints>(a), std::bit_cast<Ints>(b)));
  }));
  const auto base = static_cast<uint16_t>(packed_base(top, Signed));
  std::memcpy(block + kPackedBlock, &base, sizeof base);
  for (int64_t i = 0; i < kPackedBlock; i += kLanes) {
    meanwhile(i);
    store_codes(block + i, packed_code(bits_of(load(values + i)), noise.at(i), base, Signed),
                kLanes);
  }
}

}  // namespace stoker::kernels::inline STOKER_ISA
