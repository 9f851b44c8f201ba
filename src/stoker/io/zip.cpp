#include "stoker/io/zip.h"

#include <c10/util/Exception.h>

#include <algorithm>

#include "stoker/io/bytes.h"
#include "stoker/io/checksum.h"

// The offsets within records are those of PKWARE's APPNOTE, section 4.3.

namespace stoker::io {
namespace {

constexpr int64_t kLongestEnding = 65'536 + 128;
constexpr int64_t kMaxDirectoryBytes = 100'000'000;
constexpr int64_t kSeeZip64 = 0xffff'ffff;

std::string central_directory_of(const File& file) {
  const int64_t ending_bytes = std::min(file.size(), kLongestEnding);
  const std::string ending = file.read(file.size() - ending_bytes, ending_bytes);
  const size_t end = ending.rfind("PK\5\6");
  TORCH_CHECK_VALUE(end != std::string::npos, "it is cut short: the archive has no end");
  int64_t size = number_at<uint32_t>(ending, end + 12);
  int64_t offset = number_at<uint32_t>(ending, end + 16);
  if (end >= 20 && ending.substr(end - 20, 4) == "PK\6\7") {
    const std::string zip64 = file.read(number_at<int64_t>(ending, end - 12), 56);
    size = number_at<int64_t>(zip64, 40);
    offset = number_at<int64_t>(zip64, 48);
  }
  TORCH_CHECK_VALUE(size <= kMaxDirectoryBytes, "its directory claims ", size,
                    " bytes, and the limit is ", kMaxDirectoryBytes);
  return file.read(offset, size);
}

/// The 64-bit numbers that stand in for a record's fields of `kSeeZip64`.
std::string_view zip64_numbers(std::string_view extra) {
  while (extra.size() >= 4 && number_at<uint16_t>(extra) != 1) {
    extra.remove_prefix(std::min<size_t>(extra.size(), 4 + number_at<uint16_t>(extra, 2)));
  }
  return extra.substr(std::min<size_t>(extra.size(), 4));
}

}  // namespace

ZipReader::ZipReader(const File& file) : file_(&file) {
  const std::string records = central_directory_of(file);
  std::string_view directory = records;
  int64_t unclaimed = file_->size();
  while (!directory.empty()) {
    const size_t name_bytes = number_at<uint16_t>(directory, 28);
    const size_t extra_bytes = number_at<uint16_t>(directory, 30);
    const size_t record_bytes = 46 + name_bytes + extra_bytes + number_at<uint16_t>(directory, 32);
    TORCH_CHECK_VALUE(directory.starts_with("PK\1\2") && record_bytes <= directory.size(),
                      "the archive's directory is damaged");
    const std::string_view name = directory.substr(46, name_bytes);
    const std::string_view wide = zip64_numbers(directory.substr(46 + name_bytes, extra_bytes));
    size_t wide_offset = 0;
    const auto number = [&](size_t offset) {
      const int64_t value32 = number_at<uint32_t>(directory, offset);
      if (value32 != kSeeZip64) return value32;
      return number_at<int64_t>(wide, std::exchange(wide_offset, wide_offset + 8));
    };
    const int64_t size = number(24);
    TORCH_CHECK_VALUE(number_at<uint16_t>(directory, 10) == 0 && number(20) == size,
                      "the archive is compressed or damaged; save it again with torch.save");
    TORCH_CHECK_VALUE(size >= 0 && size <= unclaimed, "its entries claim more bytes than it has");
    unclaimed -= size;
    entries_[std::string(name.substr(name.find('/') + 1))] = {number(42), size,
                                                              number_at<uint32_t>(directory, 16)};
    directory.remove_prefix(record_bytes);
  }
}

const ZipReader::Entry& ZipReader::entry(const std::string& name) const {
  const auto found = entries_.find(name);
  TORCH_CHECK_VALUE(found != entries_.end(), "the archive lacks '", printable(name), "'");
  return found->second;
}

void ZipReader::read(const std::string& name, std::span<char> bytes) const {
  const Entry& found = entry(name);
  const std::string header = file_->read(found.offset, 30);
  file_->read(found.offset + 30 + number_at<uint16_t>(header, 26) + number_at<uint16_t>(header, 28),
              bytes);
  // torch.serialization.set_crc32_options(False) leaves zeros.
  TORCH_CHECK_VALUE(found.crc32 == 0 || found.crc32 == crc32({bytes.data(), bytes.size()}),
                    "it is damaged: '", printable(name), "' does not match its checksum");
}

std::string ZipReader::read(const std::string& name) const {
  std::string bytes(size_of(name), '\0');
  read(name, bytes);
  return bytes;
}

}  // namespace stoker::io
