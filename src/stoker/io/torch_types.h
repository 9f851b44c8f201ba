#pragma once

// How `torch.save` names element types.

#include <c10/core/ScalarType.h>

#include <array>
#include <string_view>

namespace stoker::io {

/// An older type is named by its class of storage, and a newer one by its dtype.
struct TorchType {
  bool is_storage() const { return name.ends_with("Storage"); }

  std::string_view name;
  c10::ScalarType type;
};

inline constexpr auto kTorchTypes = std::to_array<TorchType>({
    {"BoolStorage", c10::kBool},
    {"ByteStorage", c10::kByte},
    {"CharStorage", c10::kChar},
    {"ShortStorage", c10::kShort},
    {"IntStorage", c10::kInt},
    {"LongStorage", c10::kLong},
    {"HalfStorage", c10::kHalf},
    {"BFloat16Storage", c10::kBFloat16},
    {"FloatStorage", c10::kFloat},
    {"DoubleStorage", c10::kDouble},
    {"ComplexFloatStorage", c10::kComplexFloat},
    {"ComplexDoubleStorage", c10::kComplexDouble},
    {"float8_e4m3fn", c10::kFloat8_e4m3fn},
    {"float8_e5m2", c10::kFloat8_e5m2},
    {"uint16", c10::kUInt16},
    {"uint32", c10::kUInt32},
    {"uint64", c10::kUInt64},
});

}  // namespace stoker::io
