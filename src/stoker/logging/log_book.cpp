#include "stoker/logging/log_book.h"

#include <random>

#include "stoker/io/checksum.h"
#include "stoker/io/file.h"
#include "stoker/logging/json_lines.h"

namespace stoker::logging {
namespace {

constexpr const char* kIdName = "run_id";

}  // namespace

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
                 const std::vector<std::shared_ptr<Logger>>& loggers)
    : run_(run) {
  // The file first, so that no tracker is left running if it cannot be read.
  if (run.directory) {
    file_.emplace(*run.directory / kLogName);
    rewind(*run.directory / kLogName, step);
  }
  for (const auto& logger : loggers) channels_.emplace_back(logger, run);
  if (!run.directory) return;
  read_records(*run.directory / kLogName, [&](const Record& record) {
    take_new(record, written_);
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
