#pragma once

#include <cstdint>
#include <type_traits>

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

constexpr int64_t bytes_of(Format format) {
  if (format == Format::bf16 || format == Format::f16) return 2;
  return format == Format::e4m3 || format == Format::e5m2 ? 1 : 4;
}

/// Numbers in someone else's memory. `Void` is void or const void. Null data means absent.
template <class Void>
struct ArrayOf {
  template <class Element>
  using Pointer = std::conditional_t<std::is_const_v<Void>, const Element, Element>*;

  ArrayOf(Pointer<float> floats = nullptr) : data(floats) {}
  ArrayOf(Void* data, Format format) : data(data), format(format) {}

  explicit operator bool() const { return data != nullptr; }

  operator ArrayOf<const void>() const
    requires(!std::is_const_v<Void>)
  {
    return {data, format};
  }

  template <class Element>
  Pointer<Element> as() const {
    return static_cast<Pointer<Element>>(data);
  }

  ArrayOf from(int64_t index) const { return {as<char>() + index * bytes_of(format), format}; }

  Void* data;
  Format format = Format::f32;
};

using Array = ArrayOf<const void>;
using MutableArray = ArrayOf<void>;

}  // namespace stoker::kernels
