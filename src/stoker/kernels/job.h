#pragma once

// What a kernel's arguments are made of, and how it is run.

#include <cstdint>
#include <type_traits>

#include "stoker/core/span.h"
#include "stoker/hardware/cpu.h"

/// Marks arithmetic that the CPU and the CUDA kernels share.
#ifdef __CUDACC__
#define STOKER_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define STOKER_HOST_DEVICE [[gnu::always_inline]] inline
#endif

namespace stoker::kernels {

/// How numbers are stored. Kernels compute in fp32, and convert as they load and store.
enum class Format : std::uint8_t {
  f32,
  bf16,
  f16,
  e4m3,
  e5m2,
  // Stored as fp32 and rounded as they are read, which spares a weight its 16-bit copy.
  f32_as_bf16,
  f32_as_f16,
};

STOKER_HOST_DEVICE constexpr int64_t bytes_of(Format format) {
  if (format == Format::bf16 || format == Format::f16) return 2;
  return format == Format::e4m3 || format == Format::e5m2 ? 1 : 4;
}

/// Numbers in someone else's memory. `Void` is void or const void. Null data means absent.
template <class Void>
struct ArrayOf {
  template <class Element>
  using Pointer = std::conditional_t<std::is_const_v<Void>, const Element, Element>*;

  STOKER_HOST_DEVICE ArrayOf(Pointer<float> floats = nullptr) : data(floats) {}
  STOKER_HOST_DEVICE ArrayOf(Void* data, Format format) : data(data), format(format) {}

  /// A mutable array is also a constant one.
  template <class Other>
    requires(std::is_const_v<Void> && !std::is_const_v<Other>)
  STOKER_HOST_DEVICE ArrayOf(ArrayOf<Other> other) : data(other.data), format(other.format) {}

  STOKER_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  template <class Element>
  STOKER_HOST_DEVICE Pointer<Element> as() const {
    return static_cast<Pointer<Element>>(data);
  }

  STOKER_HOST_DEVICE ArrayOf from(int64_t index) const {
    return {as<char>() + index * bytes_of(format), format};
  }

  Void* data;
  Format format = Format::f32;
};

using Array = ArrayOf<const void>;
using MutableArray = ArrayOf<void>;

/// Runs a job with the kernel that was built for the vectors of `isa`.
///
/// A job is a struct of raw pointers and sizes that declares `template <Isa> void run() const`.
/// Its source file under cpu/ is compiled once per kind of vector and defines `run<kIsa>()`.
/// No job's result depends on the number of threads.
template <class Job>
void run([[maybe_unused]] Isa isa, const Job& job) {
  const Span in_trace(typeid(Job));
#ifdef __x86_64__
  if (includes(isa, Isa::avx512)) return job.template run<Isa::avx512>();
  if (includes(isa, Isa::avx2)) return job.template run<Isa::avx2>();
#endif
  job.template run<Isa::portable>();
}

template <class Integer>
constexpr Integer divide_up(Integer value, auto divisor) {
  return (value + divisor - 1) / divisor;
}

template <class Integer>
constexpr Integer round_up(Integer value, auto multiple) {
  return divide_up(value, multiple) * multiple;
}

}  // namespace stoker::kernels
