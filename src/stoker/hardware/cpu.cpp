#include "stoker/hardware/cpu.h"

#include <c10/util/Exception.h>
#include <c10/util/error.h>

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include <algorithm>
#include <array>
#include <cerrno>
#include <sstream>

#include "stoker/core/text.h"

namespace stoker {
namespace {

struct NamedIsa {
  Isa isa;
  std::string_view name;
};

/// Each comes before those that it includes.
constexpr std::array<NamedIsa, 7> kIsaNames{{{Isa::amx, "amx"},
                                             {Isa::avx512_bf16, "avx512_bf16"},
                                             {Isa::avx512, "avx512"},
                                             {Isa::avx2, "avx2"},
                                             {Isa::software_amx, "software_amx"},
                                             {Isa::software_bf16, "software_bf16"},
                                             {Isa::portable, "portable"}}};

#ifdef __x86_64__
enum Register : std::uint8_t { eax, ebx, ecx, edx };

/// For the features that older compilers' builtins have no name for.
bool cpuid_bit(unsigned leaf, unsigned subleaf, Register where, int bit) {
  std::array<unsigned, 4> words{};
  __get_cpuid_count(leaf, subleaf, &words[eax], &words[ebx], &words[ecx], &words[edx]);
  return (words[where] >> bit & 1) != 0;
}

/// The tile registers make every signal's frame 8 KiB larger, so Linux wants to be asked. Its
/// answer holds for all threads, and for the children of a fork.
std::optional<std::string> ask_for_amx() {
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM
  constexpr int kTileData = 18;               // XFEATURE_XTILEDATA
  if (syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0) return std::nullopt;
  const int error = errno;
  if (error == ENOSPC) return "a thread's signal stack is too small; make it 64 KiB or more";
  return c10::utils::str_error(error) +
         "; it needs Linux 5.16 or later, and a sandbox that allows it";
}

Isa detect_isa() {
  // These builtins also confirm that the operating system saves the wide registers.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") ||
      !cpuid_bit(1, 0, ecx, 29)) {  // F16C
    return Isa::portable;
  }
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512dq") ||
      !__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512vl")) {
    return Isa::avx2;
  }
  if (!cpuid_bit(7, 1, eax, 5)) return Isa::avx512;
  const bool has_tiles = cpuid_bit(7, 0, edx, 22) && cpuid_bit(7, 0, edx, 24);  // BF16 and TILE
  return has_tiles ? Isa::amx : Isa::avx512_bf16;
}

bool detect_fp16_tiles() { return cpuid_bit(7, 1, eax, 21); }
#else
std::optional<std::string> ask_for_amx() { return std::nullopt; }
Isa detect_isa() { return Isa::portable; }
bool detect_fp16_tiles() { return false; }
#endif

}  // namespace

std::string name_of(Isa isa) {
  std::string names;
  Isa named = Isa::portable;
  for (const auto& [features, name] : kIsaNames) {
    if (!includes(isa, features) || includes(named, features)) continue;
    names += names.empty() ? "" : "+";
    names += name;
    named = named | features;
  }
  return names.empty() ? "portable" : names;
}

Isa isa_named(std::string_view name, std::string_view subject) {
  Isa isa = Isa::portable;
  std::istringstream parts(lower_case(name) + '+');
  for (std::string part; std::getline(parts, part, '+');) {
    const auto* const found = std::ranges::find(kIsaNames, part, &NamedIsa::name);
    TORCH_CHECK_VALUE(found != kIsaNames.end(), subject,
                      " must be amx, avx512_bf16, avx512, avx2 or portable, perhaps with "
                      "+software_amx or +software_bf16, but is '",
                      name, "'");
    isa = isa | found->isa;
  }
  return isa;
}

std::vector<Isa> ranked_isas(Isa isa) {
  std::vector<Isa> ranked{Isa::amx, Isa::avx512_bf16, Isa::avx512, Isa::avx2, Isa::portable};
  // Cores with AMX do bf16 dot products at about half the speed of fp32 multiply-adds.
  if (includes(isa, Isa::amx)) std::swap(ranked[1], ranked[2]);
  std::erase_if(ranked, [&](Isa each) { return !includes(isa, each); });
  return ranked;
}

Isa cpu_isa() {
  static const Isa isa = detect_isa();
  return isa;
}

bool cpu_has_fp16_tiles() {
  static const bool has_them = detect_fp16_tiles();
  return has_them;
}

const std::optional<std::string>& amx_refusal() {
  static const auto refusal = includes(cpu_isa(), Isa::amx) ? ask_for_amx() : std::nullopt;
  return refusal;
}

std::vector<Isa> usable_isas() {
  std::vector<Isa> isas = ranked_isas(cpu_isa());
  if (amx_refusal()) std::erase(isas, Isa::amx);
  return isas;
}

}  // namespace stoker
