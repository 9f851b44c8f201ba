#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace stoker {

/// An instruction set, as a set of features. Each name stands for one and for all that it needs.
enum class Isa : std::uint8_t {
  // Vectors. Every kernel is built once for each kind.
  portable = 0,
  avx2 = 1,
  avx512 = avx2 | 2,

  // Multipliers of bf16, which matmuls use beside the vectors.
  avx512_bf16 = avx512 | 4,
  amx = avx512_bf16 | 8,

  // The same arithmetic on any vectors. It is slow, and runs only when it is asked for.
  software_bf16 = 16,
  software_amx = software_bf16 | 32,
};

constexpr Isa operator|(Isa a, Isa b) {
  return static_cast<Isa>(static_cast<int>(a) | static_cast<int>(b));
}

constexpr Isa operator&(Isa a, Isa b) {
  return static_cast<Isa>(static_cast<int>(a) & static_cast<int>(b));
}

constexpr bool includes(Isa set, Isa features) { return (set & features) == features; }
constexpr Isa vectors_of(Isa isa) { return isa & Isa::avx512; }

// In hardware or in software.
constexpr bool has_bf16(Isa isa) { return isa != vectors_of(isa); }
constexpr bool has_amx(Isa isa) {
  return includes(isa, Isa::amx) || includes(isa, Isa::software_amx);
}

/// Such as "amx", or "avx2+software_amx".
std::string name_of(Isa isa);

/// Accepts any letter case. Throws c10::ValueError, which begins with `subject`.
Isa isa_named(std::string_view name, std::string_view subject);

/// The sets of the hardware's features within `isa`, fastest first. The last is always `portable`.
std::vector<Isa> ranked_isas(Isa isa);

Isa cpu_isa();
bool cpu_has_fp16_tiles();

/// Why the operating system will not let this process use the CPU's AMX, if so. The first call asks
/// it, and if it agrees, it refuses small signal stacks from then on.
const std::optional<std::string>& amx_refusal();

/// Those of `ranked_isas(cpu_isa())` that this process may use.
std::vector<Isa> usable_isas();

}  // namespace stoker
