#pragma once

#include <memory>

#include "stoker/io/file.h"

namespace stoker::io {

/// A file that is added to for a long time, and follows its path: an editor, a sync tool or a
/// clean-up may replace or remove it, or its directory, meanwhile.
class KeptFile {
 public:
  /// Makes the file and its directory, if they are not there.
  explicit KeptFile(const Path& path);

  /// Writes all of `bytes` at the end, or none.
  void append(std::string_view bytes);

  /// Takes up whatever is at the path now. If that is nothing, or an earlier copy, it gets all that
  /// it lacks.
  void restore();

  /// Of a file of text: whether its last line lacks its ending.
  bool ends_within_a_line() const;

 private:
  Path path_;
  std::unique_ptr<File> file_;
};

}  // namespace stoker::io
