#pragma once

// The raw bytes of files. Every format here stores its numbers little-endian.

#include <bit>
#include <string>
#include <string_view>

namespace stoker::io {

static_assert(std::endian::native == std::endian::little);

template <class Number>
std::string bytes_of(Number number) {
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

/// Bytes beyond the end count as zero.
template <class Number>
Number number_at(std::string_view bytes, size_t offset = 0) {
  Number number{};
  if (offset < bytes.size()) bytes.copy(reinterpret_cast<char*>(&number), sizeof number, offset);
  return number;
}

/// The start of a name from a file, fit to be shown in a message whatever its bytes are.
inline std::string printable(std::string_view bytes) {
  std::string text(bytes.substr(0, 100));
  for (char& letter : text) {
    if (letter < ' ' || letter > '~') letter = '?';
  }
  return text;
}

}  // namespace stoker::io
