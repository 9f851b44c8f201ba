#include "stoker/io/checksum.h"

#include <array>
#include <cstring>

namespace stoker::io {
namespace {

/// Entry [k][b] is the remainder of byte b followed by k zero bytes.
constexpr auto tables_for(uint32_t polynomial) {
  std::array<std::array<uint32_t, 256>, 8> tables{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t remainder = byte;
    for (auto& table : tables) {
      for (int bit = 0; bit < 8; ++bit) remainder = remainder >> 1 ^ (remainder & 1) * polynomial;
      table[byte] = remainder;
    }
  }
  return tables;
}

uint64_t take_word(std::string_view& bytes) {
  uint64_t word = 0;
  std::memcpy(&word, bytes.data(), sizeof word);
  bytes.remove_prefix(sizeof word);
  return word;
}

template <uint32_t kPolynomial>
uint32_t by_tables(std::string_view bytes, uint32_t before) {
  static constexpr auto kTables = tables_for(kPolynomial);
  uint32_t remainder = ~before;
  while (bytes.size() >= 8) {
    const uint64_t word = take_word(bytes) ^ remainder;
    remainder = 0;
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) remainder ^= kTables[7 - i][word >> 8 * i & 0xff];
  }
  for (const unsigned char byte : bytes) {
    remainder = remainder >> 8 ^ kTables[0][(remainder ^ byte) & 0xff];
  }
  return ~remainder;
}

#ifdef __x86_64__
/// Takes the whole words of `bytes`.
[[gnu::target("sse4.2")]] uint32_t by_instruction(std::string_view& bytes, uint32_t before) {
  uint64_t remainder = ~before;
  std::string_view rest = bytes;
  while (rest.size() >= 8) remainder = __builtin_ia32_crc32di(remainder, take_word(rest));
  bytes = rest;
  return ~static_cast<uint32_t>(remainder);
}
#endif

}  // namespace

uint32_t crc32c(std::string_view bytes, uint32_t before) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("sse4.2")) before = by_instruction(bytes, before);
#endif
  return by_tables<0x82f63b78>(bytes, before);
}

uint32_t crc32(std::string_view bytes, uint32_t before) {
  return by_tables<0xedb88320>(bytes, before);
}

std::string to_hex(uint32_t checksum) {
  std::string digits;
  for (int shift = 28; shift >= 0; shift -= 4) digits += "0123456789abcdef"[checksum >> shift & 15];
  return digits;
}

}  // namespace stoker::io
