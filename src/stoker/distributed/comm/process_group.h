#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <span>

#include "stoker/distributed/comm/world.h"

namespace stoker::distributed {

/// The least count from `numel` on that fills whole 16-byte words. NCCL and the update's kernel are
/// several times slower on parts that do not begin at one.
inline int64_t aligned_numel(int64_t numel, at::ScalarType type) {
  const auto per_word = std::max<int64_t>(16 / static_cast<int64_t>(c10::elementSize(type)), 1);
  return (numel + per_word - 1) / per_word * per_word;
}

/// Some of a job's ranks, with the collectives that Stoker needs of c10d. A collective that fails
/// or times out throws c10::DistError. Tensors must be contiguous.
class ProcessGroup {
 public:
  /// Waits for a collective that is under way, and gives its result.
  using Pending = std::function<at::Tensor()>;

  /// Each of the `members` must make it at the same point. One of a single rank sends nothing.
  ProcessGroup(std::shared_ptr<const Session> session, const std::string& name,
               const std::vector<int64_t>& members, c10::Device device);
  ~ProcessGroup();
  ProcessGroup(const ProcessGroup&) = delete;
  ProcessGroup& operator=(const ProcessGroup&) = delete;

  int64_t rank() const { return rank_; }
  int64_t size() const { return size_; }

  /// Where its tensors must be.
  c10::Device device() const { return device_; }

  /// In place.
  Pending all_reduce(const at::Tensor& tensor, const char* doing);
  void broadcast(const at::Tensor& tensor, int64_t from, const char* doing);

  /// The result has a row for each rank.
  Pending all_gather(const at::Tensor& tensor, const char* doing);

  /// `rows` has a row for each rank. The result is the sum of the rows that are this rank's.
  Pending reduce_scatter(const at::Tensor& rows, const char* doing);

  /// Sends so many rows to each rank, and gets so many from each.
  Pending all_to_all(const at::Tensor& rows, std::vector<int64_t> sent,
                     std::vector<int64_t> received, const char* doing);

  /// Each rank's bytes. For a group on the CPU.
  std::vector<std::string> all_gather_object(std::string_view mine, const char* doing);

  /// By this rank so far, if an all-reduce and an all-gather go round a ring.
  int64_t bytes_sent() const { return bytes_sent_; }

 private:
  Pending start(const char* doing, int64_t bytes, at::Tensor result, const auto& launch);

  std::shared_ptr<const Session> session_;
  int64_t rank_;
  int64_t size_;
  c10::Device device_;
  c10::intrusive_ptr<c10d::Backend> backend_;  ///< Null for a single rank.
  std::atomic<int64_t> bytes_sent_ = 0;
};

/// A State as bytes, for another rank of the same job. Its tensors arrive on the CPU.
std::string to_message(const State& state);
State from_message(std::string_view message);

/// Each rank's State, for a group on the CPU.
std::vector<State> all_gather_state(ProcessGroup& group, const State& mine, const char* doing);

}  // namespace stoker::distributed
