#pragma once

// The checkpoints in a run's directory.

#include "stoker/checkpoint/checkpoint.h"
#include "stoker/checkpoints.h"

namespace stoker::checkpoint {

struct Loaded {
  Path directory;
  State parts;
};

/// Whoever changes a series must hold the lock of its `run_dir`.
class Series {
 public:
  explicit Series(const Path& run_dir) : folder_(run_dir / "checkpoints") {}

  /// The directories that have a manifest, newest first.
  std::vector<Path> checkpoints() const;

  static Place place_of(const Path& checkpoint);

  /// The newest that was its run's best when it was saved.
  std::optional<Path> best() const;

  /// The newest that is whole. Warns of each newer one, and moves it out of the way. Throws, with
  /// nothing changed, if there are checkpoints and none is whole.
  std::optional<Loaded> recover(const FrozenWeights& frozen) const;

  Loaded load(const std::string& name, const FrozenWeights& frozen) const {
    return {folder_ / name, read(folder_ / name, {}, frozen)};
  }

  /// Writes the snapshot, and only then removes all but the last `keep_last` and the best. With
  /// no number, it does not look at the others.
  void add(const Snapshot& snapshot, Place place, std::optional<int64_t> keep_last) const;

 private:
  /// With or without a manifest, newest first.
  std::vector<Path> directories() const;

  Path folder_;
};

/// `path` if that is a checkpoint, or the newest checkpoint if it is a run's directory. Waits for
/// this process's saves. Throws a FileError if there is none.
Path locate(const Path& path);

/// The same, with nothing in place of the error.
std::optional<Path> try_locate(const Path& path);

}  // namespace stoker::checkpoint
