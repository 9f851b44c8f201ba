#pragma once

#include <c10/core/Allocator.h>

#include <memory>
#include <optional>

#include "stoker/io/file.h"

namespace stoker::allocator {

struct SpillFiles;

/// Memory that lives on a disk: mapped files that have no name, and so cannot outlive the process.
///
/// Any code may read and write it at any time. The kernel caches it while RAM is free and evicts it
/// when RAM is not, so it never gets the process killed. A spill is never destroyed; it gives its
/// disk space back when it is empty. Thread-safe.
class Spill {
 public:
  /// Anything smaller is not worth a trip to the disk.
  static constexpr size_t kSmallestBytes = 4096;

  /// By default, $TMPDIR or /tmp, or /var/tmp if that is itself in RAM. Throws a FileError if no
  /// file can be made there.
  static Spill& in(const std::optional<Path>& directory);

  /// The one that holds this address, or null.
  static Spill* of(const void* pointer);

  /// The disk space is taken at once, so a full disk is a FileError here, and no later fault.
  void* take(size_t bytes);
  c10::DataPtr allocate(size_t bytes);

  /// False if this is not the start of any spill's block.
  static bool give_back(void* pointer);

  /// Like memcpy. Whichever side is a spill's is reached through its file, which maps no page.
  static void copy(void* to, const void* from, size_t bytes);

  /// Gives back the disk space that lies past each spill's last block.
  static void release_free_space();

  const Path& directory() const;
  int64_t live_bytes() const;

 private:
  explicit Spill(SpillFiles& files) : files_(&files) {}

  SpillFiles* files_;
};

/// While one lives, the pages of spills that the process has touched are unmapped again within a
/// millisecond or so. That bounds the resident memory of code that walks through a whole spill and
/// knows nothing of it, as an optimizer does.
class UnmapGuard {
 public:
  UnmapGuard();
  ~UnmapGuard();
  UnmapGuard(const UnmapGuard&) = delete;
  UnmapGuard& operator=(const UnmapGuard&) = delete;

 private:
  bool is_needed_;
};

/// While it lives, the CPU tensors that this thread makes are born in `spill`, but for small ones.
/// A null spill leaves them in the pool.
class SpillGuard {
 public:
  explicit SpillGuard(Spill* spill);
  ~SpillGuard();
  SpillGuard(const SpillGuard&) = delete;
  SpillGuard& operator=(const SpillGuard&) = delete;

  static Spill* current();

 private:
  Spill* outer_;
  std::optional<UnmapGuard> unmapping_;
};

}  // namespace stoker::allocator
