#include "stoker/hardware/cpu.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include <array>

#include "stoker/core/text.h"

namespace stoker {
namespace {

#ifdef __x86_64__
enum Register : std::uint8_t { eax, ebx, ecx, edx };

/// For the features that older compilers' builtins have no name for.
bool cpuid_bit(unsigned leaf, unsigned subleaf, Register where, int bit) {
  std::array<unsigned, 4> words{};
  __get_cpuid_count(leaf, subleaf, &words[eax], &words[ebx], &words[ecx], &words[edx]);
  return (words[where] >> bit & 1) != 0;
}
#endif

std::vector<Isa> detect_isas() {
  std::vector<Isa> found;
#ifdef __x86_64__
  // These builtins also confirm that the operating system saves the wide registers.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                    cpuid_bit(1, 0, ecx, 29);  // F16C
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
    found.push_back(Isa::avx512);
  }
  if (avx2) found.push_back(Isa::avx2);
#endif
  found.push_back(Isa::portable);
  return found;
}

}  // namespace

std::string_view name_of(Isa isa) {
  switch (isa) {
    case Isa::avx512: return "avx512";
    case Isa::avx2: return "avx2";
    case Isa::portable: break;
  }
  return "portable";
}

std::optional<Isa> isa_named(std::string_view name) {
  for (const Isa isa : {Isa::portable, Isa::avx2, Isa::avx512}) {
    if (lower_case(name) == name_of(isa)) return isa;
  }
  return std::nullopt;
}

const std::vector<Isa>& supported_isas() {
  static const std::vector<Isa> isas = detect_isas();
  return isas;
}

const HalfProducts& half_products() {
  static const HalfProducts found = [] {
#ifdef __x86_64__
    if (supported_isas().front() == Isa::avx512) {
      return HalfProducts{.bf16 = cpuid_bit(7, 1, eax, 5),
                          .fp16 = cpuid_bit(7, 1, eax, 21),  // AMX-FP16
                          .bf16_tiles = cpuid_bit(7, 0, edx, 22)};
    }
#endif
    return HalfProducts{};
  }();
  return found;
}

}  // namespace stoker
