#pragma once

#include <c10/util/Exception.h>

#include <map>

#include "stoker/core/json.h"
#include "stoker/io/file.h"

namespace stoker::checkpoint {

/// A checkpoint that is not what was written. One of a newer format does not count as damaged.
class Damaged : public c10::ValueError {
 public:
  Damaged(const Path& directory, const std::string& cause);
};

/// The file that makes a directory a checkpoint. docs/formats.md has the format.
struct Manifest {
  /// The newest. A checkpoint is written as the oldest that can describe it: shards came with 2,
  /// the file of frozen weights with 3, and sealed tensors with 4.
  static constexpr int64_t kVersion = 4;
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
    std::optional<File> file;  ///< Nothing if it has no tensors of its own.
    std::map<std::string, std::string>
        frozen;                          ///< Its other tensors, and their names in that file.
    std::map<std::string, File> sealed;  ///< Its tensors that each have a file to themselves.
  };

  struct Frozen {
    File file;
    std::map<std::string, std::string> digests;  ///< Of each tensor in it.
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
  std::optional<Frozen> frozen;
  bool has_frozen_shards = false;  ///< For `text`: whether any rank's own manifest has `frozen`.
  std::string crc32c;  ///< Set by `read`. It covers the files' checksums, so it tells saves apart.
};

}  // namespace stoker::checkpoint
