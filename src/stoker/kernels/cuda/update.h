#pragma once

// The fused update, which follows the norm.

#include <bit>
#include <cmath>

#include "stoker/kernels/cuda/norm.h"

namespace stoker::kernels::cuda {

struct ScalarMath {
  using Real = float;
  using Value = float;

  STOKER_HOST_DEVICE static float root(float value) { return std::sqrt(value); }
  STOKER_HOST_DEVICE static float max(float a, float b) { return Max{}(a, b); }
  STOKER_HOST_DEVICE static float sign(float value) {
    return value > 0 ? 1 : value < 0 ? -1 : value;
  }
};

/// An UpdateTarget, less what the tensors of a launch share. State has one format.
struct Target {
  STOKER_HOST_DEVICE bool is_aligned_fp32() const {
    bool is = gradient && !state_is_packed && weight_format == Format::f32 &&
              gradient_format == Format::f32 && state_format == Format::f32;
    for (const void* array : state) is = is && is_aligned(static_cast<const float*>(array));
    return is && is_aligned(static_cast<const float*>(weight)) &&
           is_aligned(static_cast<const float*>(gradient)) && is_aligned(average);
  }

  void* weight;
  const void* gradient;
  void* state[rules::kMaxStates];
  float* average;
  int32_t number;
  Format weight_format, gradient_format, state_format;
  bool state_is_packed;
};

/// One thread's elements.
struct Elements {
  Quad weight, gradient, state[rules::kMaxStates], average;
};

/// Steps tensors that share a rule's settings and their step count. A block of threads covers one
/// block of packed state at a time.
template <class Rule>
struct Update {
  static constexpr int kThreads = kPackedBlock / kQuad;

  int64_t blocks() const { return list.chunks(); }

  template <class ThreadBlock>
  STOKER_HOST_DEVICE void run(const ThreadBlock& block, int64_t index) const {
    if (clip_result && clip_result->not_finite != kAllFinite) return;
    const float scale =
        clip_result ? static_cast<float>(clip_result->gradient_scale) : gradient_scale;
    list.for_each_part(index, [&](int tensor, int64_t begin, int64_t end) {
      const Target target = list.tensors[tensor];
      const int64_t whole = target.is_aligned_fp32() ? end - (end - begin) % kPackedBlock : begin;
      block.for_each_thread([&](int thread) {
        for (int64_t i = begin + thread * kQuad; i < whole; i += kPackedBlock)
          step_fp32(target, i, scale);
      });
      for (int64_t first = whole; first < end; first += kPackedBlock)
        step_any(block, target, first, end, scale);
    });
  }

  STOKER_HOST_DEVICE void apply_rule(Elements& own, float scale) const {
    for (int lane = 0; lane < kQuad; ++lane) {
      float state[rules::kMaxStates];
      for (int s = 0; s < rules::kMaxStates; ++s) state[s] = own.state[s][lane];
      step(own.weight[lane], own.gradient[lane] * scale, state);
      for (int s = 0; s < rules::kMaxStates; ++s) own.state[s][lane] = state[s];
    }
  }

  STOKER_HOST_DEVICE void update_average(Elements& own) const {
    for (int lane = 0; lane < kQuad; ++lane) {
      own.average[lane] = ema_update(own.average[lane], own.weight[lane], one_minus_decay);
    }
  }

  /// All loads come before the first use, so that they are in flight together.
  STOKER_HOST_DEVICE void step_fp32(const Target& target, int64_t index, float scale) const {
    const int64_t quad = index / kQuad;
    const auto in = [=](void* array) -> Quad& { return static_cast<Quad*>(array)[quad]; };
    Elements own{in(target.weight), static_cast<const Quad*>(target.gradient)[quad]};
    for (int s = 0; s < rules::kMaxStates; ++s) {
      if (target.state[s]) own.state[s] = in(target.state[s]);
    }
    if (target.average) own.average = in(target.average);
    apply_rule(own, scale);
    update_average(own);
    in(target.weight) = own.weight;
    for (int s = 0; s < rules::kMaxStates; ++s) {
      if (target.state[s]) in(target.state[s]) = own.state[s];
    }
    if (target.average) in(target.average) = own.average;
  }

  /// One packed block's worth of elements, in any format and at any address.
  template <class ThreadBlock>
  STOKER_HOST_DEVICE void step_any(const ThreadBlock& block, const Target& target, int64_t first,
                                   int64_t end, float scale) const {
    typename ThreadBlock::template PerThread<Elements> elements;
    block.for_each_thread([&](int thread) {
      const int64_t index = first + thread * kQuad;
      const int count = lanes_before(index, end);
      Elements& own =
          elements[thread] = {load({target.weight, target.weight_format}, index, count)};
      if (target.average) own.average = load(target.average + index, count);
      if (target.gradient) step_and_store(target, own, index, count, scale);
      update_average(own);
      if (target.average) store(target.average + index, own.average, count);
    });
    for (int s = 0; s < rules::kMaxStates; ++s) {
      if (!target.state_is_packed || !target.state[s]) continue;
      const int32_t top = block.reduce(Max{}, [&](int thread) {
        int32_t own = 0;
        for (const float value : elements[thread].state[s].lanes)
          own = Max{}(own, std::bit_cast<int32_t>(value) & INT32_MAX);
        return own;
      });
      block.for_each_thread([&](int thread) {
        pack(target, s, first + thread * kQuad, elements[thread].state[s],
             packed_base(top, s == 0));
      });
    }
  }

  /// Leaves `own.weight` as it was stored. Packed state is not stored yet.
  STOKER_HOST_DEVICE void step_and_store(const Target& target, Elements& own, int64_t index,
                                         int count, float scale) const {
    own.gradient = load({target.gradient, target.gradient_format}, index, count);
    for (int s = 0; s < rules::kMaxStates; ++s) {
      if (!target.state[s]) continue;
      own.state[s] = target.state_is_packed
                         ? unpack(target, s, index)
                         : load({target.state[s], target.state_format}, index, count);
    }
    apply_rule(own, scale);
    const auto round_and_store = [&](MutableArray array, int which, Quad& values) {
      const uint32_t key = noise_key(steps, target.number, which);
      for (int lane = 0; lane < kQuad; ++lane) {
        const uint32_t noise = noise_at(static_cast<uint32_t>(index + lane), key);
        float& value = values[lane];
        if (array.format == Format::bf16)
          value = std::bit_cast<float>(stochastic_bf16_code(value, noise) << 16);
        if (array.format == Format::f16) value = stochastic_f16(value, noise);
      }
      store(array, index, values, count);
    };
    round_and_store({target.weight, target.weight_format}, 0, own.weight);
    for (int s = 0; s < rules::kMaxStates; ++s) {
      if (target.state[s] && !target.state_is_packed)
        round_and_store({target.state[s], target.state_format}, s + 1, own.state[s]);
      // Lanes past the end must not set a packed block's range.
      for (int lane = 0; lane < kQuad; ++lane)
        own.state[s][lane] = lane < count ? own.state[s][lane] : 0;
    }
  }

  STOKER_HOST_DEVICE static uint8_t* packed_block(const Target& target, int state, int64_t index) {
    return static_cast<uint8_t*>(target.state[state]) + index / kPackedBlock * kPackedBytes;
  }

  STOKER_HOST_DEVICE static Quad unpack(const Target& target, int state, int64_t index) {
    const uint8_t* block = packed_block(target, state, index);
    const uint32_t base = block[kPackedBlock] | block[kPackedBlock + 1] << 8;
    Quad values;
    for (int lane = 0; lane < kQuad; ++lane) {
      const uint32_t code = block[index % kPackedBlock + lane];
      values[lane] = std::bit_cast<float>(unpacked(code, base, state == 0));
    }
    return values;
  }

  STOKER_HOST_DEVICE void pack(const Target& target, int state, int64_t index, const Quad& values,
                               uint32_t base) const {
    uint8_t* block = packed_block(target, state, index);
    const uint32_t key = noise_key(steps, target.number, state + 1);
    for (int lane = 0; lane < kQuad; ++lane) {
      block[index % kPackedBlock + lane] =
          packed_code(std::bit_cast<uint32_t>(values[lane]),
                      noise_at(static_cast<uint32_t>(index + lane), key), base, state == 0);
    }
    if (index % kPackedBlock != 0) return;
    block[kPackedBlock] = base;
    block[kPackedBlock + 1] = base >> 8;
  }

  typename Rule::template Step<ScalarMath> step;
  int64_t steps = 0;
  float gradient_scale = 1;
  float one_minus_decay = 0;
  /// If there is one, it gives the scale, or forbids the step.
  const ClipResult* clip_result = nullptr;
  TensorList<Target, 54, 2048> list;
};

}  // namespace stoker::kernels::cuda
