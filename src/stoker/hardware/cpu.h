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

}  // namespace stoker
