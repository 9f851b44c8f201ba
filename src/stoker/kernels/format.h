#pragma once

#include <cstdint>
#include <type_traits>

#include "stoker/kernels/host_device.h"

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

}  // namespace stoker::kernels
