#pragma once

// Weights that do not change are written once, to a file that later checkpoints link to.
//
// That a weight is frozen only makes it worth looking at. Its checksum at each save decides whether
// the file still has it, so one that changes by any means is never saved stale.

#include <memory>
#include <unordered_map>

#include "stoker/checkpoint/manifest.h"
#include "stoker/io/state_file.h"

namespace stoker::checkpoint {

/// Each tensor's type, shape and checksum, as "Float [3, 4] 0f3a61c2".
std::vector<std::string> digests_of(const NamedTensors& tensors);

/// For a tensor that holds a frozen weight or a copy of one, by its `identity_of`: the weight's
/// name.
using FrozenNames = std::unordered_map<std::string, std::string>;

/// Looks in the parts that hold weights by name: the model, its averages and its best.
FrozenNames find_frozen(const State& parts, const NamedTensors& weights);

/// What a checkpoint's file of frozen weights held as `names`, if `weights` have the same values.
std::optional<NamedTensors> rebuild_frozen(const Manifest::Frozen& frozen,
                                           const std::vector<std::string>& names,
                                           const NamedTensors& weights);

/// Remembers the latest file of frozen weights from one save to the next. A save must have been
/// written before the next begins.
class FrozenStore {
 public:
  /// What one save has of frozen weights: a copy of them, or an earlier file, which it holds open.
  struct Pending {
    Manifest::Frozen frozen;
    std::optional<io::SafetensorsImage> image;
    std::shared_ptr<const io::File> earlier;
    Path earlier_path;
  };

  /// Moves the tensors that the file is to hold from `encoded`, which has an entry for each of
  /// `parts`, to those parts' `frozen`. Nothing if no file is worth it.
  std::optional<Pending> take(const FrozenNames& names, std::vector<io::EncodedState>& encoded,
                              std::vector<Manifest::Part>& parts);

  /// Puts the file at `path`, durably. Throws, and forgets the earlier file, if that is damaged.
  Manifest::Frozen write(const Pending& pending, const Path& path);

  /// Takes the file of a checkpoint that was just written or verified for the latest.
  void remember(const Path& directory, const Manifest::Frozen& frozen);

 private:
  struct Latest {
    Manifest::Frozen frozen;
    Path path;
    std::filesystem::file_time_type written;
  };

  /// Nothing if it has been removed, or written to.
  std::optional<Pending> open_latest() const;

  /// Reads the earlier file through, into any `copy`.
  void verify(const Pending& pending, io::PendingFile* copy);

  std::optional<Latest> latest_;
  std::unordered_map<std::string, std::string> digests_;  ///< At the last save, by part and name.
  int64_t saves_unverified_ = 0;
};

/// A run's frozen weights, as a save or a load is given them. By default there are none.
struct FrozenWeights {
  NamedTensors live;  ///< They stand in for a damaged file that had the same values.
  FrozenNames names;  ///< For a save.
  std::shared_ptr<FrozenStore> store;
  std::shared_ptr<FrozenStore> store_of_shards;
  int64_t rank = 0;
};

}  // namespace stoker::checkpoint
