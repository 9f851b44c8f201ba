#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

namespace stoker {

/// The instruction sets that CPU kernels are built for, narrowest first.
enum class Isa : std::uint8_t { portable, avx2, avx512 };

std::string_view name_of(Isa isa);

/// Accepts any letter case.
std::optional<Isa> isa_named(std::string_view name);

/// The builds that this CPU can run, widest first. The last is always `portable`.
const std::vector<Isa>& supported_isas();

/// The CPU's instructions for products of 16-bit numbers.
struct HalfProducts {
  bool bf16 = false;
  bool fp16 = false;
  bool bf16_tiles = false;  ///< AMX, which is several times as fast as fp32.
};

const HalfProducts& half_products();

}  // namespace stoker
