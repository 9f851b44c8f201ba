// How an Accelerator goes through its loader.

#include "stoker/train/accelerator.h"

namespace stoker {

data::Settings Accelerator::data_settings() const {
  return {config_.turbo_dataloader, config_.num_workers, config_.prefetch_factor, device_};
}

Pass Accelerator::dataloader() { return Pass(*this); }

void Accelerator::begin_pass() {
  TORCH_CHECK_VALUE(cursor_.batches(),
                    "this Accelerator has no loader; hand one in when making it");
  // A loop that left after the last batch has had its whole pass.
  if (cursor_.is_exhausted()) next_batch();
  cursor_.restart_pass();
}

std::optional<Tree> Accelerator::next_batch() {
  std::optional<Tree> batch = cursor_.next();
  is_on_last_batch_ = batch && cursor_.is_exhausted();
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
