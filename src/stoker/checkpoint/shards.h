#pragma once

// Checkpoints that several ranks write together.

#include <c10/util/FunctionRef.h>

#include <optional>

#include "stoker/core/state.h"

namespace stoker::checkpoint {

/// The ranks that write a checkpoint, as its writer's thread sees them.
struct RankGroup {
  int64_t rank = 0;
  int64_t size = 1;
  /// Each rank's text.
  std::function<std::vector<std::string>(const std::string& mine)> all_gather_object;

  bool leads() const { return rank == 0; }

  /// Runs `work` on every rank. If it throws on any, this throws on all.
  void together(c10::function_ref<void()> work) const;
};

/// One rank's slice of a tensor, as a State holds it.
struct Shard {
  static std::optional<Shard> in(const State& state);
  State state() const;

  at::Tensor values;
  std::vector<int64_t> offsets;
  std::vector<int64_t> whole;
  bool is_first_copy;  ///< Among the ranks that have the same slice.
};

/// A part's state with a stub in place of each shard, and the shards that this rank is to write.
struct WithoutShards {
  /// Unless it `looks` for shards, the rest is the part itself.
  WithoutShards(const State& part, bool looks);

  State rest;
  State::Dict own;
  bool has_shards = false;
};

/// The reverse, from every rank's `own`. Throws c10::ValueError unless they fill each tensor.
State with_whole_tensors(const State& rest, std::vector<State> of_each_rank);

}  // namespace stoker::checkpoint
