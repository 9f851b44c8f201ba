#include "stoker/logging/channel.h"

#include <algorithm>

#include "stoker/core/errors.h"
#include "stoker/core/text.h"
#include "stoker/logging/json_lines.h"
#include "stoker/logging/secrets.h"

namespace stoker::logging {
namespace {

constexpr std::chrono::seconds kLongestPause{300};

std::string fit_to_show(const std::exception& error) { return without_secrets(message_of(error)); }

Path sent_log_for(const Path& run_dir, const std::string& logger) {
  std::string name = plain_name(logger);
  std::ranges::replace(name, '/', '_');
  return run_dir / "trackers" / (name + ".sent");
}

}  // namespace

Record take_new(Record record, LastSteps& held) {
  std::erase_if(record.values, [&](const auto& value) {
    const auto [last, is_first] = held.try_emplace(value.first, record.step);
    if (!is_first && last->second >= record.step) return true;
    last->second = record.step;
    return false;
  });
  return record;
}

Channel::Channel(std::shared_ptr<Logger> logger, const RunInfo& run)
    : logger_(std::move(logger)), name_(logger_->name()) {
  try {
    if (std::optional<LastSteps> held = logger_->begin(run)) {
      sent_ = std::move(*held);
    } else if (run.directory) {
      const Path path = sent_log_for(*run.directory, name_);
      if (sent_log_.emplace(path).ends_within_a_line()) sent_log_->append("\n");
      read_records(path, [&](const Record& record) { take_new(record, sent_); });
    }
    is_open_ = true;
  } catch (const std::exception& error) {
    TORCH_WARN("Training goes on without ", name_, ", which could not start: ", fit_to_show(error));
  }
}

void Channel::send(const Record& record) {
  if (!is_open_) return;
  Record fresh = take_new(record, sent_);
  if (fresh.values.empty()) return;
  {
    const std::scoped_lock lock(mutex_);
    if (!failure_.empty() && backlog_.size() >= kMaxBacklog) backlog_.pop_front();
    backlog_.push_back(std::move(fresh));
    if (Clock::now() >= retry_at_ && !std::exchange(is_draining_, true)) {
      worker_.post([this] { drain(); });
    }
  }
  warn_of_failure();
}

void Channel::drain() {
  std::unique_lock lock(mutex_);
  while (!backlog_.empty()) {
    Record record = std::move(backlog_.front());
    backlog_.pop_front();
    lock.unlock();
    std::string failure;
    try {
      logger_->log(record);
      const std::string line = line_of(std::exchange(record, {}));
      if (sent_log_) sent_log_->append(line);
    } catch (const std::exception& error) {
      failure = ": " + fit_to_show(error);
    }
    lock.lock();
    if (!record.values.empty()) backlog_.push_front(std::move(record));
    failure_ = failure;
    if (!failure.empty()) {
      retry_at_ = Clock::now() + std::exchange(pause_, std::min(2 * pause_, kLongestPause));
      break;
    }
    pause_ = std::chrono::seconds(1);
  }
  is_draining_ = false;
}

void Channel::warn_of_failure() {
  std::unique_lock lock(mutex_);
  const std::string failure = failure_;
  lock.unlock();
  if (!std::exchange(has_warned_, !failure.empty()) && !failure.empty()) {
    TORCH_WARN("Training goes on, and Stoker will try again, after ", name_, " failed", failure);
  }
}

void Channel::close(RunStatus status) {
  if (!std::exchange(is_open_, false) || getpid() != process_) return;
  worker_.wait();
  warn_of_failure();
  drain();
  std::string failure = failure_;
  try {
    logger_->end_as(status);
    if (sent_log_) sent_log_->restore();
  } catch (const std::exception& error) {
    failure = ": " + fit_to_show(error);
  }
  if (!failure.empty()) {
    TORCH_WARN(name_, " ended with ", backlog_.size(), " records unsent, and a failure", failure);
  }
}

}  // namespace stoker::logging
