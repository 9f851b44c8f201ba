// How an Accelerator goes through its loader.

#include "stoker/distributed/world.h"
#include "stoker/train/accelerator.h"

namespace stoker {

data::Settings Accelerator::data_settings() const {
  return {.turbo = config_.turbo_dataloader,
          .num_workers = config_.num_workers,
          .prefetch_factor = config_.prefetch_factor,
          .device = device_,
          .processes = parallel_ ? distributed::local_world_size() : 1};
}

Pass Accelerator::dataloader() { return Pass(*this); }

void Accelerator::begin_pass() {
  TORCH_CHECK_VALUE(cursor_.batches(),
                    "this Accelerator has no loader; hand one in when making it");
  // A loop that left after the last batch has had its whole pass.
  if (meet("the start of a pass over the loader", cursor_.is_exhausted() ? 0 : 1) == 0)
    next_batch();
  cursor_.restart_pass();
}

std::optional<Tree> Accelerator::next_batch() {
  std::optional<Tree> batch = next_of(cursor_);
  const bool others_go_on = cursor_.is_shared_out().value_or(false) &&
                            cursor_.position().batch < cursor_.batches()->size().value_or(0);
  is_on_last_batch_ = batch && cursor_.is_exhausted() && !others_go_on;
  if (!batch) {
    cursor_.finish_pass();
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
