#pragma once

#include <chrono>

#include "stoker/data.h"

namespace stoker::data {

/// A run's position in its training batches. The position can be loaded before the batches are
/// known.
///
/// When ranks shard the batches, the position counts all of theirs, so it serves any number of
/// them.
class Cursor {
 public:
  explicit Cursor(int64_t epoch = 0) : position_{epoch} {}

  /// Other batches than the present ones start their epoch from the beginning.
  void attach(BatchesRef batches, const Settings& settings);

  /// From the next start on, takes batch `rank` of each round of `ranks`.
  void set_shard(int64_t rank, int64_t ranks, bool is_read_alike);

  /// Nothing until `set_shard` has said.
  std::optional<bool> is_sharded() const { return is_sharded_; }

  /// For a round that other ranks have a batch in, and this one has not.
  void skip_round() { position_.batch += settings_.ranks; }

  /// Drops the other ranks' batches now, so that a stream's own state is that of the position.
  void finish_round();

  bool is_started() const { return is_started_; }

  /// Nothing at the end of the epoch, until `finish_epoch`.
  std::optional<Tree> next();

  /// If the position was loaded from another program's checkpoint, which has no state of the
  /// batches, reads the epoch up to it. `generators` are left as they are.
  void catch_up(const Stateful& generators);
  bool needs_to_catch_up() const { return loaded_.find("is_foreign") != nullptr; }

  /// Whether the position was just loaded, and the batches may depend on more than it holds.
  bool needs_resume_check() const;

  /// The same as `next`, but makes the batch twice, and warns if the two differ. `surroundings` is
  /// all else that a checkpoint restores and a loader may use.
  std::optional<Tree> next_with_resume_check(const Stateful& surroundings);

  /// A digest of an epoch's first few batches, were it not sharded. The batches are put back as
  /// they were, but the global generators are not.
  std::string probe() const;

  /// Those of the batches, and not the global ones.
  Stateful own_generators() const;

  /// Whether the epoch is sure to have no more batches.
  bool is_exhausted() const { return is_started_ && batches_->is_exhausted(); }

  bool is_on_last() const { return is_started_ && batches_->is_on_last(); }

  void finish_epoch();

  /// Goes back to the start of the epoch, unless the position was loaded and has not been used yet.
  void restart_epoch();

  /// Lets something else go through the batches, which it finds as they are at this position.
  /// `next` takes up the epoch again afterwards.
  void suspend();

  const BatchesRef& batches() const { return batches_; }
  Batches::Position position() const { return position_; }

  /// For the report: what the batches are, how they are made, and whether workers would pay.
  std::string describe() const;

  /// Reading on does not change it, so it needs no snapshot.
  State state_dict() const;
  void load_state_dict(const State& state);

 private:
  using Clock = std::chrono::steady_clock;

  std::optional<Tree> read();
  void hand_over_loaded();
  void drop(int64_t count);

  BatchesRef batches_;
  Batches::Position position_;
  Settings settings_;
  std::optional<bool> is_sharded_;
  int64_t left_in_round_ = 0;
  bool is_started_ = false;
  State loaded_;  ///< The batches' own state, until they are next read.
  bool is_only_suspended_ = false;

  // Within epochs, each from its first batch on.
  Clock::time_point read_at_;
  Clock::duration waited_{};
  Clock::duration elapsed_{};
};

}  // namespace stoker::data
