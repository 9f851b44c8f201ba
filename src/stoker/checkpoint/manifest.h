#pragma once

#include <c10/util/Exception.h>

#include "stoker/core/json.h"
#include "stoker/io/file.h"

namespace stoker::checkpoint {

/// A checkpoint that is not what was written. One of a newer format does not count as damaged.
class Damaged : public c10::ValueError {
 public:
  Damaged(const Path& directory, const std::string& cause);
};

/// The file that makes a directory a checkpoint. docs/checkpoints.md has the format.
struct Manifest {
  /// The newest. A checkpoint without shards is written as version 1.
  static constexpr int64_t kVersion = 2;
  static constexpr const char* kShards = "shards";
  static constexpr int64_t kMaxBytes = 100'000'000;
  static constexpr const char* kName = "manifest.json";

  struct File {
    std::string name;
    int64_t bytes = 0;
    std::string crc32c;
  };

  struct Part {
    std::string name;
    Json state;
    std::optional<File> file;  ///< Nothing if it has no tensors.
  };

  static bool is_in(const Path& directory);

  /// Throws Damaged, or c10::ValueError for a newer format or some other program's manifest.
  static Manifest read(const Path& directory);

  /// Nothing if there is none, or it is damaged.
  static std::optional<Manifest> try_read(const Path& directory);

  /// Throws c10::ValueError if `read` would not take it back.
  std::string text() const;

  bool is_best = false;  ///< Whether its run had had no better weights.
  std::vector<Part> parts;
  std::string crc32c;  ///< Set by `read`. It covers the files' checksums, so it tells saves apart.
};

}  // namespace stoker::checkpoint
