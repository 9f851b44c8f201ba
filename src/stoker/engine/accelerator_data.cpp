// How an Accelerator goes through its loader.

#include "stoker/core/random.h"
#include "stoker/distributed/comm/world.h"
#include "stoker/distributed/parallel.h"
#include "stoker/engine/accelerator.h"
#include "stoker/profile/stopwatch.h"

namespace stoker {

data::Settings Accelerator::data_settings() const {
  int64_t workers = data::Settings::kAutoWorkers;
  if (config_.num_workers != OptionValue("auto"))
    assign("num_workers", config_.num_workers, workers);
  return {.turbo = config_.turbo_dataloader,
          .num_workers = workers,
          .prefetch_factor = config_.prefetch_factor,
          .device = device_,
          .processes = parallel_ ? distributed::local_world_size() : 1};
}

std::optional<Tree> Accelerator::next_of(data::Cursor& cursor) {
  const auto read = [&] {
    const profile::Lap lap(*stopwatch_, profile::Phase::wait_for_data);
    if (!cursor.needs_resume_check()) return cursor.next();
    checkpoint::Parts parts = registered_;
    parts.push_back({"random", global_generators(device_, attachments_.host)});
    const auto save = [&] {
      const auto on_disk = copies_within_budget();
      return checkpoint::gather(parts).snapshot();
    };
    const auto load = [&](const State& saved) {
      for (const checkpoint::Part& part : parts) part.object.load(saved[part.name]);
    };
    return cursor.next_with_resume_check({save, load});
  };
  if (!parallel_) return read();
  const auto* shards = std::get_if<bool>(&config_.shard_data);
  return parallel()->rng().next(cursor, shards ? std::optional(*shards) : std::nullopt, read);
}

Pass Accelerator::dataloader() { return Pass(*this); }

void Accelerator::begin_pass() {
  TORCH_CHECK_VALUE(cursor_.batches(),
                    "this Accelerator has no loader; hand one in when making it");
  // A loop that left after the last batch has had its whole pass.
  if (barrier("the start of a pass over the loader", cursor_.is_exhausted() ? 0 : 1) == 0)
    next_batch();
  cursor_.restart_epoch();
}

std::optional<Tree> Accelerator::next_batch() {
  std::optional<Tree> batch = next_of(cursor_);
  const bool others_go_on = cursor_.is_sharded().value_or(false) &&
                            cursor_.position().batch < cursor_.batches()->size().value_or(0);
  is_on_last_batch_ = batch && cursor_.is_on_last() && !others_go_on;
  if (!batch) {
    cursor_.finish_epoch();
    end_epoch();
  }
  return batch;
}

Pass::Iterator& Pass::Iterator::operator++() {
  std::optional<Tree> batch = accelerator_->next_batch();
  is_at_end_ = !batch;
  batch_ = std::move(batch).value_or(Tree());
  return *this;
}

}  // namespace stoker
