#include "stoker/engine/epoch_iterator.h"

#include "stoker/distributed/comm/world.h"

namespace stoker::engine {

data::Settings loader_settings(const Context& context, const distributed::Strategy& strategy) {
  const AcceleratorConfig& config = context.config;
  int64_t workers = data::Settings::kAutoWorkers;
  if (config.num_workers != OptionValue("auto")) assign("num_workers", config.num_workers, workers);
  return {.turbo = config.turbo_dataloader,
          .num_workers = workers,
          .prefetch_factor = config.prefetch_factor,
          .device = context.device,
          .processes = strategy.world_size() > 1 ? distributed::local_world_size() : 1};
}

std::optional<Tree> EpochIterator::next_of(data::Cursor& cursor) {
  return strategy_.next_batch(cursor, [&] { return read(cursor); });
}

std::optional<Tree> EpochIterator::read(data::Cursor& cursor) {
  const profile::Lap lap = context_.time(profile::Phase::wait_for_data);
  if (cursor.needs_to_catch_up()) cursor.catch_up(context_.generators());
  if (!cursor.needs_resume_check()) return cursor.next();
  // All else that a checkpoint restores, and that the loader may depend on.
  checkpoint::Parts parts = checkpointer_.registered();
  parts.push_back({"random", context_.generators()});
  const auto save = [&] {
    const auto on_disk = checkpointer_.spill_copies();
    return checkpoint::gather(parts).snapshot();
  };
  const auto load = [&](const State& saved) {
    for (const checkpoint::Part& part : parts) part.object.load(saved[part.name]);
  };
  return cursor.next_with_resume_check({save, load});
}

void EpochIterator::join() {
  cursor_.skip_round();
  accumulator_.commit_empty();
  updater_.update_if_full();
}

void EpochIterator::begin() {
  TORCH_CHECK_VALUE(cursor_.batches(),
                    "this Accelerator has no loader; hand one in when making it");
  // A loop that left after the last batch has had its whole epoch.
  const double has_more = cursor_.is_exhausted() ? 0 : 1;
  if (strategy_.all_reduce_max("the start of a pass over the loader", has_more) == 0) next_or_end();
  cursor_.restart_epoch();
}

std::optional<Tree> EpochIterator::next_or_end() {
  std::optional<Tree> batch = next();
  const bool others_go_on = cursor_.is_sharded().value_or(false) &&
                            cursor_.position().batch < cursor_.batches()->size().value_or(0);
  accumulator_.set_ends_epoch(batch && cursor_.is_on_last() && !others_go_on);
  if (!batch) {
    finish();
    updater_.end_epoch();
  }
  return batch;
}

}  // namespace stoker::engine
