#pragma once

#include "stoker/engine/checkpointer.h"
#include "stoker/engine/updater.h"

namespace stoker::engine {

data::Settings loader_settings(const Context& context, const distributed::Strategy& strategy);

/// Gives this rank its batches, epoch after epoch, from wherever the run was saved.
class EpochIterator {
 public:
  EpochIterator(const Context& context, distributed::Strategy& strategy,
                GradAccumulator& accumulator, Updater& updater, Checkpointer& checkpointer,
                data::Cursor& cursor)
      : context_(context),
        strategy_(strategy),
        accumulator_(accumulator),
        updater_(updater),
        checkpointer_(checkpointer),
        cursor_(cursor) {}

  /// Another loader than the present one starts its epoch from the beginning.
  void attach(const BatchesRef& loader) {
    cursor_.attach(loader, loader_settings(context_, strategy_));
  }

  /// Nothing once this rank has had its share of the epoch, until `finish`.
  std::optional<Tree> next() { return next_of(cursor_); }

  /// The same for a loader that is not trained on.
  std::optional<Tree> next_of(data::Cursor& cursor);

  /// In place of a step, for a rank that has no batch while others have.
  void join();

  /// Moves on to the next epoch.
  void finish() { cursor_.finish_epoch(); }

  // A user's `for` over the loader is made of those.

  /// Starts the epoch over, unless the position was just loaded.
  void begin();

  /// The last batch closes a short window, and after it the epoch is ended.
  std::optional<Tree> next_or_end();

  void abandon() { accumulator_.set_ends_epoch(false); }

 private:
  std::optional<Tree> read(data::Cursor& cursor);

  const Context& context_;
  distributed::Strategy& strategy_;
  GradAccumulator& accumulator_;
  Updater& updater_;
  Checkpointer& checkpointer_;
  data::Cursor& cursor_;
};

}  // namespace stoker::engine
