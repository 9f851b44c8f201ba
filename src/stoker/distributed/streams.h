#pragma once

#include "stoker/core/host.h"
#include "stoker/data/cursor.h"
#include "stoker/distributed/crew.h"
#include "stoker/distributed/grid.h"

namespace stoker::distributed {

/// Which ranks draw the same random numbers, and which read the same batches.
///
/// Rank 0 draws as a single process would. Tensor-parallel ranks draw alike, since they repeat one
/// computation, and all others differently. A pass over the data begins from rank 0's generators
/// on every rank, so that all shuffle alike.
class Streams {
 public:
  Streams(Crew& crew, Grid& grid, at::Device device, std::shared_ptr<Host> host);

  /// Sets the ranks' generators apart, the first time. Until then a script draws as it was seeded.
  void part();

  /// This rank's next batch. With nothing for `shards`, a loader is shared out unless the ranks
  /// have different ones.
  std::optional<Tree> next(data::Cursor& cursor, std::optional<bool> shards);

  /// `generators` as a part of a checkpoint.
  Stateful saved(const Stateful& generators);

 private:
  void share_within_tp();
  void check_sharing(std::optional<int64_t> batches, bool is_asked_for);

  Crew& crew_;
  Grid& grid_;
  at::Device device_;
  std::shared_ptr<Host> host_;
  Stateful generators_;
  bool are_apart_ = false;
  bool has_warned_ = false;
};

}  // namespace stoker::distributed
