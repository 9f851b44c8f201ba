#include "stoker/trainer/saver.h"

#include "stoker/allocator/spill.h"
#include "stoker/core/errors.h"
#include "stoker/core/span.h"
#include "stoker/logging/json_lines.h"

namespace stoker::trainer {

Saver::~Saver() {
  for (const Write& write : writes_) write.done.wait();
}

void Saver::save(const checkpoint::Parts& parts, const Path& run_dir, checkpoint::Place place,
                 bool is_best, int64_t keep_last, const checkpoint::RankGroup& ranks) {
  const Span in_trace(phase::kSave);
  // One snapshot in memory at a time.
  if (std::ranges::any_of(writes_, &Write::is_checkpoint)) wait();
  const auto snapshot =
      std::make_shared<checkpoint::Snapshot>(checkpoint::gather(parts), is_best, ranks);
  post(c10::str("the checkpoint of update ", place.updates), [=] {
    ranks.together([&] {
      if (!ranks.leads()) return;
      io::make_directories(run_dir);
      io::File(run_dir / logging::kLogName, io::File::Mode::append).sync();
    });
    checkpoint::Series(run_dir).add(*snapshot, place, keep_last);
  });
  writes_.back().is_checkpoint = true;
  writes_.back().is_best = is_best;
}

void Saver::post(std::string what, std::function<void()> write) {
  // Any copy that the writer makes goes where the caller's would.
  auto job = [write = std::move(write), spill = allocator::SpillGuard::current()] {
    const allocator::SpillGuard as_for_the_caller(spill);
    write();
  };
  writes_.push_back({std::move(what), checkpoint::writer().post(std::move(job))});
}

void Saver::report_failures() {
  while (!writes_.empty() && is_ready(writes_.front().done)) {
    Write write = std::move(writes_.front());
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
      TORCH_WARN("Stoker could not save ", write.what, ": ", message_of(error),
                 ". Earlier saves are unharmed.");
    }
  }
}

bool Saver::wait() {
  if (!writes_.empty()) writes_.back().done.wait();
  report_failures();
  return has_latest_;
}

void Saver::finish() {
  wait();
  const auto failures = std::exchange(failures_, {});
  if (!failures.empty()) std::rethrow_exception(failures.begin()->second);
}

}  // namespace stoker::trainer
