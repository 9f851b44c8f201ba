#pragma once

#include <map>

#include "stoker/io/file.h"

namespace stoker::io {

/// The uncompressed zip archives that `torch.save` writes. Unlike torch's own reader, this one
/// verifies checksums. Whatever is wrong with the archive throws c10::ValueError.
class ZipReader {
 public:
  explicit ZipReader(const File& file);

  /// Names leave out the archive's one top folder.
  bool contains(const std::string& name) const { return entries_.contains(name); }
  int64_t size_of(const std::string& name) const { return entry(name).size; }

  /// `bytes` must have the entry's size.
  void read(const std::string& name, std::span<char> bytes) const;
  std::string read(const std::string& name) const;

 private:
  struct Entry {
    int64_t offset;
    int64_t size;
    uint32_t crc32;
  };

  const Entry& entry(const std::string& name) const;

  const File* file_;
  std::map<std::string, Entry> entries_;
};

}  // namespace stoker::io
