#include "stoker/trainer/pending_writes.h"

#include <utility>

#include "stoker/core/errors.h"

namespace stoker::trainer {

PendingWrites::~PendingWrites() {
  for (const Write& write : writes_) write.done.wait();
}

void PendingWrites::report_failures() {
  while (!writes_.empty() &&
         writes_.front().done.wait_for(std::chrono::seconds(0)) == std::future_status::ready) {
    const Write write = std::move(writes_.front());
    writes_.pop_front();
    if (write.is_checkpoint) has_latest_ = true;
    const std::string kind = write.is_checkpoint ? "a checkpoint" : write.what;
    try {
      write.done.get();
      failures_.erase(kind);
      has_best_ = has_best_ || write.is_best;
    } catch (const std::exception& error) {
      failures_[kind] = std::current_exception();
      if (write.is_checkpoint) has_latest_ = false;
      has_lost_checkpoint_ = has_lost_checkpoint_ || write.is_checkpoint;
      TORCH_WARN("Stoker could not save ", write.what, ": ", message_of(error),
                 ". Earlier saves are unharmed.");
    }
  }
}

bool PendingWrites::wait() {
  if (!writes_.empty()) writes_.back().done.wait();
  report_failures();
  return has_latest_;
}

void PendingWrites::finish() {
  wait();
  const auto failures = std::exchange(failures_, {});
  if (!failures.empty()) std::rethrow_exception(failures.begin()->second);
}

}  // namespace stoker::trainer
