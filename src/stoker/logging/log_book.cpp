#include "stoker/logging/log_book.h"

#include <algorithm>
#include <random>

#include "stoker/core/errors.h"
#include "stoker/core/text.h"
#include "stoker/io/checksum.h"
#include "stoker/io/file.h"
#include "stoker/logging/secrets.h"

namespace stoker::logging {
namespace {

constexpr std::chrono::seconds kLongestPause{300};
constexpr const char* kIdName = "run_id";

std::string fit_to_show(const std::exception& error) { return without_secrets(message_of(error)); }

Path sent_log_for(const Path& run_dir, const std::string& logger) {
  std::string name = plain_name(logger);
  std::ranges::replace(name, '/', '_');
  return run_dir / "trackers" / (name + ".sent");
}

/// Leaves out the values that `held` covers, and makes it cover the rest.
Record take_new(Record record, LastSteps& held) {
  std::erase_if(record.values, [&](const auto& value) {
    const auto [last, is_first] = held.try_emplace(value.first, record.step);
    if (!is_first && last->second >= record.step) return true;
    last->second = record.step;
    return false;
  });
  return record;
}

}  // namespace

Channel::Channel(std::shared_ptr<Logger> logger, const RunInfo& run, LastStepsReader& reader)
    : logger_(std::move(logger)), name_(logger_->name()) {
  try {
    if (std::optional<LastSteps> held = logger_->begin(run)) {
      sent_ = std::move(*held);
    } else if (run.directory) {
      const Path path = sent_log_for(*run.directory, name_);
      if (sent_log_.emplace(path).ends_within_a_line()) sent_log_->append("\n");
      sent_ = reader.read(path);
    }
    is_open_ = true;
  } catch (const std::exception& error) {
    TORCH_WARN("Training goes on without ", name_, ", which could not start: ", fit_to_show(error));
  }
}

bool Channel::lacks_any_of(const LastSteps& logged) const {
  return is_open_ && std::ranges::any_of(logged, [&](const auto& last) {
           const auto sent = sent_.find(last.first);
           return sent == sent_.end() || sent->second < last.second;
         });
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

std::string run_id(const std::optional<Path>& directory) {
  std::random_device entropy;
  std::string id = io::to_hex(entropy()) + io::to_hex(entropy());
  if (!directory) return id;
  const Path path = *directory / kIdName;
  if (!exists(path)) io::write_atomically(path, id + "\n");
  id = io::reading(path, [&] { return io::read_file(path, 64); });
  std::erase_if(id, [](unsigned char letter) { return letter > 127 || !std::isalnum(letter); });
  TORCH_CHECK_VALUE(!id.empty(), io::quoted(path), " is empty; remove it");
  return id;
}

LogBook::LogBook(const RunInfo& run, int64_t step,
                 const std::vector<std::shared_ptr<Logger>>& loggers, LastStepsReader& reader)
    : run_(run) {
  // The file first, so that no tracker is left running if it cannot be read.
  const Path path = run.directory.value_or(Path()) / kLogName;
  LastSteps logged;
  if (run.directory) {
    file_.emplace(path);
    rewind(path, step);
    // No new record is of an earlier step, so only these could be written twice.
    read_records_from(path, step, [&](const Record& record) { take_new(record, written_); });
    if (!loggers.empty()) logged = reader.read(path);
  }
  for (const auto& logger : loggers) channels_.emplace_back(logger, run, reader);
  const auto is_behind = [&](const Channel& channel) { return channel.lacks_any_of(logged); };
  if (std::ranges::none_of(channels_, is_behind)) return;
  read_records(path, [&](const Record& record) {
    for (Channel& channel : channels_) channel.send(record);
  });
}

LogBook::~LogBook() {
  try {
    close(RunStatus::failed);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): only a warning that was made
                                     // an error, while another is on its way.
  }
}

void LogBook::write(Record record) {
  for (auto& value : record.values) {
    if (is_reserved(value.first)) value.first += '_';
  }
  record = take_new(std::move(record), written_);
  if (record.values.empty()) return;
  add_to_file(line_of(record));
  for (Channel& channel : channels_) channel.send(record);
}

void LogBook::restore() { add_to_file(""); }

void LogBook::add_to_file(std::string_view lines) {
  if (!file_ || !run_.directory) return;
  try {
    file_->restore();
    if (file_->ends_within_a_line()) file_->append("\n");  // As an editor may leave it.
    if (!lines.empty()) file_->append(lines);
    const Path id = *run_.directory / kIdName;
    if (!exists(id)) io::write_atomically(id, run_.id + "\n");
    if (!lines.empty()) is_failing_ = false;
  } catch (const std::system_error& error) {
    if (!std::exchange(is_failing_, true)) {
      TORCH_WARN("Training goes on, but Stoker ", error.what());
    }
  }
}

void LogBook::close(RunStatus status) {
  for (Channel& channel : channels_) channel.close(status);
  restore();
  file_.reset();
}

}  // namespace stoker::logging
