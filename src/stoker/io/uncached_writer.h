#pragma once

#include <cstdlib>
#include <memory>

#include "stoker/io/file.h"

namespace stoker::io {

/// Writes a new file in pieces of any size, past the page cache. A large file then takes no more
/// memory than one small buffer.
class UncachedWriter {
 public:
  explicit UncachedWriter(const Path& path);

  void write(std::string_view bytes);

  /// As PendingFile's.
  void commit();

 private:
  void flush();

  PendingFile file_;
  std::unique_ptr<char, decltype(&std::free)> buffer_;
  size_t used_ = 0;
};

}  // namespace stoker::io
