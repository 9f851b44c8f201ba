#pragma once

#include <memory>

#include "stoker/io/file.h"

namespace stoker::io {

/// Keeps a directory for one holder at a time, on any machine that shares it. The system lets go
/// when the process dies, however it dies, and a forked child does not inherit it.
///
/// On this machine it holds even if the directory is replaced or removed. For others, it does again
/// after `renew`.
class DirectoryLock {
 public:
  /// Makes the directory. Throws c10::Error if another holder has it.
  explicit DirectoryLock(const Path& directory);
  ~DirectoryLock();
  DirectoryLock(const DirectoryLock&) = delete;
  DirectoryLock& operator=(const DirectoryLock&) = delete;

  /// Takes the directory again, if it is no longer the one that was locked. Throws c10::Error if
  /// another holder has come first. A disk that fails is left for the next write to report.
  void renew();

 private:
  class LockedFile;

  Path directory_;
  std::unique_ptr<LockedFile> lock_file_;
  std::unique_ptr<LockedFile> parent_;  ///< Null where the parent directory cannot be read.
};

}  // namespace stoker::io
