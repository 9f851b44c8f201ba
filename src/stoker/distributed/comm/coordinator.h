#pragma once

#include "stoker/checkpoint/shards.h"
#include "stoker/distributed/comm/process_group.h"
#include "stoker/distributed/partition.h"

namespace stoker::distributed {

/// All of a job's ranks, and how they talk on the CPU.
///
/// In each round every rank names what it wants, and all do the most urgent of those. So a rank
/// that has run out of batches, or has passed a block by, serves the others until its own turn
/// comes, and ranks that are out of step get an error and not a hang.
class Coordinator {
 public:
  /// Most urgent first.
  enum class Kind : uint8_t {
    gather,
    choose_unit,
    reduce,
    start_all_reduce,
    update,
    gather_rows,
    barrier
  };

  struct Item {
    Kind kind;
    int64_t index = 0;

    auto operator<=>(const Item&) const = default;
  };

  /// Does any item, with the largest `value` that was given for it.
  using Serve = std::function<void(Item, double value)>;

  Coordinator(Timeout timeout, Serve serve);

  const std::shared_ptr<const Session>& session() const { return session_; }
  int64_t rank() const { return session_->rank(); }

  /// Returns once `wanted` has been done, with the largest value that was given for it.
  double request(Item wanted, const char* doing, double value = 0);

  /// Every rank must come to these, under the same name, or all throw c10::DistError. The first
  /// gives the largest value.
  double barrier(const char* name, double value = 0);
  std::vector<State> all_gather_object(const char* name, const State& mine);

  /// Without the barrier, for ranks that a request has just brought together.
  std::vector<State> all_gather_now(const char* name, const State& mine);
  ProcessGroup& everyone() { return everyone_; }

  /// For this thread, and for the thread that writes checkpoints.
  checkpoint::RankGroup ranks(const char* name);
  const checkpoint::RankGroup& writers() const { return writers_; }

  /// Throws c10::ValueError on every rank, with the first line that differs, unless all have the
  /// same `description`.
  void check_alike(const std::string& description);

 private:
  std::shared_ptr<const Session> session_;
  ProcessGroup everyone_;
  checkpoint::RankGroup writers_;
  Serve serve_;
};

}  // namespace stoker::distributed
