#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace stoker::io {

// `before` is the checksum of the bytes that precede these.

/// Castagnoli's CRC, of checkpoints and TensorBoard's records.
uint32_t crc32c(std::string_view bytes, uint32_t before = 0);

/// The CRC of zip files.
uint32_t crc32(std::string_view bytes, uint32_t before = 0);

/// Eight digits.
std::string to_hex(uint32_t checksum);

}  // namespace stoker::io
