#pragma once

#include "stoker/core/host.h"
#include "stoker/data/cursor.h"
#include "stoker/distributed/comm/coordinator.h"
#include "stoker/distributed/mesh.h"

namespace stoker::distributed {

/// Which ranks draw the same random numbers, and which read the same batches.
///
/// Rank 0 draws as a single process would. Tensor-parallel ranks draw alike, since they repeat one
/// computation, and all others differently. An epoch begins from rank 0's generators
/// on every rank, so that all shuffle alike.
class RankRng {
 public:
  RankRng(Coordinator& coordinator, DeviceMesh& device_mesh, at::Device device,
          std::shared_ptr<Host> host);

  /// Seeds the ranks' generators differently, the first time. Until then a script draws as it was
  /// seeded.
  void seed_apart();

  /// This rank's next batch, which `read` takes from the cursor. With nothing for `shards`, a
  /// loader is sharded if it gives every rank the same batches, and refused if that cannot be
  /// told.
  std::optional<Tree> next(data::Cursor& cursor, std::optional<bool> shards,
                           c10::function_ref<std::optional<Tree>()> read);

  /// `generators` as a part of a checkpoint.
  Stateful saved(const Stateful& generators);

 private:
  void broadcast_within_tp();
  /// `all` is what each rank has said at the start of the epoch.
  bool should_shard(const data::Cursor& cursor, const std::vector<State>& all,
                    std::optional<bool> shards);
  bool reads_the_same(const data::Cursor& cursor, const State& of_first_rank);

  Coordinator& coordinator_;
  DeviceMesh& device_mesh_;
  at::Device device_;
  std::shared_ptr<Host> host_;
  Stateful generators_;
  bool are_apart_ = false;
};

}  // namespace stoker::distributed
