#pragma once

// A checkpoint is a directory of safetensors files and a manifest. It holds a dict of parts.

#include "stoker/checkpoint/frozen.h"
#include "stoker/checkpoint/manifest.h"
#include "stoker/checkpoint/shards.h"
#include "stoker/core/state.h"
#include "stoker/core/worker.h"
#include "stoker/io/safetensors.h"

namespace stoker::checkpoint {

/// One of the things that a checkpoint holds. Checkpoints know no more of them than this.
struct Part {
  /// What happens if a checkpoint lacks the part. Unless it is refused, the part stays as it is.
  enum class IfAbsent { refuse, warn, ignore };

  std::string name;
  Stateful object;
  IfAbsent if_absent = IfAbsent::refuse;
};

using Parts = std::vector<Part>;

/// A dict of the parts' states, with their live tensors.
State gather(const Parts& parts);

/// Loads the parts in their order, all or none: if one throws, those before it are put back.
/// `source` names the states in errors.
void restore(const Parts& parts, const State& saved, const std::string& source);

/// A checkpoint in memory. Making one is the only time for which training must stand still.
class Snapshot {
 public:
  /// With several ranks, each copies and writes its own shards, and the leader all the rest.
  explicit Snapshot(const State& parts, bool is_best = false, RankGroup ranks = {},
                    const FrozenWeights& frozen = {});

  /// Atomic and durable: a failure or a kill leaves any checkpoint that the directory held. Files
  /// that belong to no checkpoint are left alone.
  void write(const Path& directory) const;

  /// The same, with the lock of the directory.
  void write_locked(const Path& directory) const;

  const RankGroup& ranks() const { return ranks_; }

 private:
  void write_files(const Path& directory, const std::optional<std::string>& shards) const;

  RankGroup ranks_;
  std::shared_ptr<const Snapshot> own_shards_;
  Manifest manifest_;
  std::vector<std::optional<io::SafetensorsImage>> images_;  ///< One for each part.
  std::vector<NamedTensors> sealed_;  ///< The same. They never change, so they are not copied.
  std::shared_ptr<FrozenStore> store_;
  std::optional<FrozenStore::Pending> frozen_;
};

/// Throws what making or writing a Snapshot would say of the parts' values, but copies nothing.
void check_can_save(const State& parts);

/// The thread on which all of a process's saves are written, in order. Exit waits for it.
Worker& writer();

/// Reads and verifies all the parts, or only those named. Throws Damaged if one is not whole.
/// After reading all, later saves with the stores of `frozen` link to this checkpoint's file.
State read(const Path& directory, const std::vector<std::string>& only = {},
           const FrozenWeights& frozen = {});

/// Takes the manifest first, so that a kill midway leaves nothing that looks whole.
void remove(const Path& directory);

}  // namespace stoker::checkpoint
