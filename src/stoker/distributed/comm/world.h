#pragma once

// The processes of a job, and how they find each other.

#include <atomic>

#include "stoker/distributed.h"

namespace stoker::distributed {

/// Whether a launcher, such as torchrun or srun, has started this process as one of a job's.
bool is_launched();

/// The rank within this machine, if the launcher gave it.
std::optional<int64_t> local_rank();
int64_t local_world_size();

/// One rendezvous of all ranks, with keys of its own in the store. Making it waits for them all.
class Session {
 public:
  explicit Session(Timeout timeout);
  ~Session();
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;

  /// Each of the `members` must ask, with the same name.
  c10::intrusive_ptr<c10d::Backend> connect(const std::string& name,
                                            const std::vector<int64_t>& members,
                                            c10::Device device) const;

  /// Throws c10::DistError for a collective that failed. It names the ranks that have not failed
  /// too, since it is one of those that died or hangs.
  [[noreturn]] void fail(const std::string& doing, const std::string& cause) const;

  bool has_failed() const { return has_failed_; }

  int64_t rank() const { return rank_; }
  int64_t size() const { return size_; }
  std::vector<int64_t> all_ranks() const;

  /// For messages: how many updates have been made.
  mutable std::atomic<int64_t> updates = 0;

 private:
  int64_t rank_;
  int64_t size_;
  Timeout timeout_;
  mutable std::atomic<bool> has_failed_ = false;
  c10::intrusive_ptr<c10d::Store> store_;
};

/// torch's own Gloo back end.
c10::intrusive_ptr<c10d::Backend> make_gloo(const c10::intrusive_ptr<c10d::Store>& store, int rank,
                                            int size, Timeout timeout);

}  // namespace stoker::distributed
