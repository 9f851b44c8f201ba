#pragma once

#include "stoker/checkpoint/shards.h"
#include "stoker/distributed/comm/negotiator.h"
#include "stoker/distributed/partition.h"

namespace stoker::distributed {

/// All of a job's ranks, and how they talk on the CPU. While one waits for the others, it serves
/// whatever they ask of it.
class Coordinator {
 public:
  using Serve = std::function<void(Negotiator::Item, double value)>;

  Coordinator(Timeout timeout, Serve serve);

  const std::shared_ptr<const Session>& session() const { return session_; }
  int64_t rank() const { return session_->rank(); }

  void request(Negotiator::Item item, const char* doing, double value = 0);

  /// Every rank must come to these, under the same name. The first gives the largest value.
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
  Negotiator negotiator_{everyone_};
  checkpoint::RankGroup writers_;
  Serve serve_;
};

}  // namespace stoker::distributed
