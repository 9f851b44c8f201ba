#pragma once

// A thread reads and writes four elements at a time: with one instruction if they are aligned.

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <cstdint>

#include "stoker/kernels/job.h"

#ifdef __CUDA_ARCH__
#define STOKER_UNROLL _Pragma("unroll")
#else
#define STOKER_UNROLL
#endif

namespace stoker::kernels::cuda {

inline constexpr int kQuad = 4;

template <class Element>
struct alignas(kQuad * sizeof(Element)) QuadOf {
  STOKER_HOST_DEVICE Element& operator[](int lane) { return lanes[lane]; }
  STOKER_HOST_DEVICE const Element& operator[](int lane) const { return lanes[lane]; }

  Element lanes[kQuad];
};

using Quad = QuadOf<float>;

/// How many of the four elements from `index` on lie before `end`.
STOKER_HOST_DEVICE int lanes_before(int64_t index, int64_t end) {
  return end - index >= kQuad ? kQuad : end > index ? static_cast<int>(end - index) : 0;
}

template <class Element>
STOKER_HOST_DEVICE bool is_aligned(const Element* data) {
  return reinterpret_cast<uintptr_t>(data) % sizeof(QuadOf<Element>) == 0;
}

template <class Element>
STOKER_HOST_DEVICE Quad widened(QuadOf<Element> stored) {
  Quad values;
  for (int lane = 0; lane < kQuad; ++lane) values[lane] = stored[lane];
  return values;
}

/// Lanes from `count` on are zero.
template <class Element>
STOKER_HOST_DEVICE Quad load(const Element* from, int count) {
  if (count == kQuad && is_aligned(from))
    return widened(*reinterpret_cast<const QuadOf<Element>*>(from));
  Quad values{};
  for (int lane = 0; lane < kQuad; ++lane) {
    if (lane < count) values[lane] = from[lane];
  }
  return values;
}

/// Rounds to nearest even.
template <class Element>
STOKER_HOST_DEVICE void store(Element* to, const Quad& values, int count) {
  QuadOf<Element> stored;
  for (int lane = 0; lane < kQuad; ++lane) stored[lane] = values[lane];
  if (count == kQuad && is_aligned(to)) {
    *reinterpret_cast<QuadOf<Element>*>(to) = stored;
  } else {
    for (int lane = 0; lane < kQuad; ++lane) {
      if (lane < count) to[lane] = stored[lane];
    }
  }
}

/// Calls `work` with a pointer to the elements of an f32, bf16 or f16 array.
template <class Void, class Work>
STOKER_HOST_DEVICE auto with_elements(ArrayOf<Void> array, const Work& work) {
  if (array.format == Format::bf16) return work(array.template as<c10::BFloat16>());
  if (array.format == Format::f16) return work(array.template as<c10::Half>());
  return work(array.template as<float>());
}

STOKER_HOST_DEVICE Quad load(Array array, int64_t index, int count) {
  return with_elements(array, [=](const auto* data) { return load(data + index, count); });
}

STOKER_HOST_DEVICE void store(MutableArray array, int64_t index, const Quad& values, int count) {
  with_elements(array, [&](auto* data) { store(data + index, values, count); });
}

/// Calls `work(index, count, values)` for one thread's share of `size` elements. Whatever the
/// address of `data`, all quads but the first and the last are whole and aligned.
template <int Threads, class Element, class Work>
STOKER_HOST_DEVICE void for_each_quad(const Element* data, int64_t size, int thread,
                                      const Work& work) {
  constexpr int kStride = Threads * kQuad;
  constexpr int kInFlight = 4;  // One load at a time would leave the memory idle.
  const auto lead = static_cast<int>(reinterpret_cast<uintptr_t>(data) / sizeof(Element) % kQuad);
  const int to_aligned = (kQuad - lead) % kQuad;
  const int head = size < to_aligned ? static_cast<int>(size) : to_aligned;
  const int64_t tail = head + (size - head) / kQuad * kQuad;
  if (thread == 0 && head > 0) work(0, head, load(data, head));
  for (int64_t first = head + thread * kQuad; first < tail; first += kInFlight * kStride) {
    QuadOf<Element> stored[kInFlight]{};
    STOKER_UNROLL
    for (int k = 0; k < kInFlight; ++k) {
      if (const int64_t i = first + k * kStride; i < tail)
        stored[k] = *reinterpret_cast<const QuadOf<Element>*>(data + i);
    }
    STOKER_UNROLL
    for (int k = 0; k < kInFlight; ++k) {
      if (const int64_t i = first + k * kStride; i < tail) work(i, kQuad, widened(stored[k]));
    }
  }
  if (const auto rest = static_cast<int>(size - tail); thread == Threads - 1 && rest > 0)
    work(tail, rest, load(data + tail, rest));
}

}  // namespace stoker::kernels::cuda
