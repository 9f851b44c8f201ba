#pragma once

#include <optional>

#include "stoker/io/file.h"

namespace stoker::io {

/// Keeps a directory for one holder at a time, on any machine that shares it. The system lets go
/// when the process dies, however it dies, and a forked child does not inherit it.
class DirectoryLock {
 public:
  /// Makes the directory. Throws c10::Error if another holder has it.
  explicit DirectoryLock(const Path& directory);
  ~DirectoryLock();
  DirectoryLock(const DirectoryLock&) = delete;
  DirectoryLock& operator=(const DirectoryLock&) = delete;

 private:
  Path path_;
  std::optional<File> file_;
};

}  // namespace stoker::io
