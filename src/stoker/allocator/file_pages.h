#pragma once

#include <vector>

#include "stoker/allocator/arena.h"
#include "stoker/io/file.h"

namespace stoker::allocator {

/// A file in `directory` that has no name. Negative, with errno set, on failure.
int open_unnamed(const Path& directory);

/// Memory on a disk: a mapped file for each reservation. Not thread-safe.
///
/// fork() does not copy such memory. So the child maps the files privately, and the parent moves on
/// to copies of them before it changes them, unless the child has ended by then.
class FilePages final : public Pages {
 public:
  struct Mapping {
    std::byte* base;
    size_t capacity;
    int file;
    size_t bytes = 0;
  };

  explicit FilePages(Path directory) : directory_(std::move(directory)) {}

  std::byte* reserve(size_t bytes) override;
  void unreserve(std::byte* base, size_t bytes) override;
  bool commit(std::byte* base, size_t before, size_t after) override;
  void discard(std::byte* /*begin*/, size_t /*bytes*/) override {}

  const Mapping* holding(const void* pointer) const;

  /// Dirty pages stay in the kernel's cache, so nothing is lost.
  void unmap_pages() const;

  void before_fork();
  void after_fork_in_parent();
  void after_fork_in_child();

  /// Whether these are a parent's files, which must be neither written to nor shortened.
  bool is_inherited() const { return is_inherited_; }

  /// Whether a living child maps the files.
  bool has_children();

  /// Goes on with copies of the files. Nothing may write to them meanwhile. False, with `error`
  /// set, if the disk has no room; the children then see whatever changes.
  bool leave_to_children();

  const Path& directory() const { return directory_; }

  /// Why the latest request was refused.
  int error() const { return error_; }

 private:
  std::vector<Mapping>::iterator at(std::byte* base);
  bool move_to_copy(Mapping& mapping);
  void forget_children();

  Path directory_;
  std::vector<Mapping> mappings_;
  int error_ = 0;
  bool is_inherited_ = false;
  std::vector<int> children_;  ///< For each, a pipe whose other end closes when the child ends.
  int childs_end_ = -1;
};

}  // namespace stoker::allocator
