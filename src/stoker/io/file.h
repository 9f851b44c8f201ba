#pragma once

#include <cstdint>
#include <memory>
#include <new>
#include <span>
#include <string>
#include <string_view>

#include "stoker/core/errors.h"

namespace stoker::io {

/// 'runs/a', for messages.
std::string quoted(const Path& path);

/// An open file. Every failure throws a FileError that names it.
class File {
 public:
  enum class Mode { read, replace, append };

  File(Path path, Mode mode);
  ~File();
  File(const File&) = delete;
  File& operator=(const File&) = delete;

  int64_t size() const;
  /// Throws c10::ValueError if the file ends too soon.
  void read(int64_t offset, std::span<char> bytes) const;
  std::string read(int64_t offset, int64_t size) const;

  void write(std::string_view bytes);
  /// For a new file: sends page-aligned `bytes` past the page cache where the file system allows,
  /// which leaves the CPU and its memory to training.
  void write_uncached(std::string_view bytes);
  /// Writes all of `bytes` at the end, or none.
  void append_whole(std::string_view bytes);
  void truncate(int64_t size);
  void sync();

  int descriptor() const { return descriptor_; }

 private:
  Path path_;
  int descriptor_;
};

/// Whether `path` still leads to the open file.
bool is_at(const File& file, const Path& path);

inline constexpr size_t kPageBytes = 4096;

/// Throws c10::ValueError, without reading it, if the file has more than `limit` bytes.
std::string read_file(const Path& path, int64_t limit);

/// Makes the directory and its parents, so that they last through a power failure.
void make_directories(const Path& directory);
void sync_directory(const Path& directory);

/// A file that is written under a temporary name. Until `commit`, nobody sees it, and a failure or
/// a kill leaves whatever was at `path`.
class PendingFile {
 public:
  explicit PendingFile(Path path);
  ~PendingFile();
  PendingFile(const PendingFile&) = delete;
  PendingFile& operator=(const PendingFile&) = delete;

  File* operator->() { return &file_; }

  /// Syncs the file, renames it and syncs its directory.
  void commit();

  static bool is_temporary(const Path& path);

 private:
  Path path_;
  Path temporary_;
  File file_;
};

/// Throws what writing the file would, and leaves only its directory.
inline void check_writable(const Path& path) { const PendingFile probe(path); }

void write_atomically(const Path& path, std::string_view bytes);

[[noreturn]] inline void refuse_for_memory(const Path& path) {
  C10_THROW_ERROR(ValueError,
                  "cannot read " + quoted(path) +
                      ": what it describes does not fit in memory; it is damaged, or needs more");
}

/// Runs `work`, which reads the file. If the file is not what it should be, or describes more than
/// the memory can hold, throws a c10::ValueError that names it.
template <class Work>
auto reading(const Path& path, const Work& work) {
  try {
    return in_context("cannot read " + quoted(path), work);
  } catch (const std::bad_alloc&) {
    refuse_for_memory(path);
  }
}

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
