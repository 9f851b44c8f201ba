#include "stoker/logging/log_book.h"

#include <random>

#include "stoker/core/errors.h"
#include "stoker/io/checksum.h"
#include "stoker/logging/json_lines.h"

namespace stoker::logging {

std::string run_id(const std::optional<Path>& directory) {
  std::random_device entropy;
  std::string id = io::to_hex(entropy()) + io::to_hex(entropy());
  if (!directory) return id;
  const Path path = *directory / "run_id";
  if (!exists(path)) io::write_atomically(path, id + "\n");
  id = in_context("cannot read " + io::quoted(path), [&] { return io::read_file(path, 64); });
  std::erase_if(id, [](unsigned char letter) { return letter > 127 || !std::isalnum(letter); });
  TORCH_CHECK_VALUE(!id.empty(), io::quoted(path), " is empty; remove it");
  return id;
}

LogBook::LogBook(const RunInfo& run, int64_t step,
                 const std::vector<std::shared_ptr<Logger>>& loggers) {
  for (const auto& logger : loggers) channels_.emplace_back(logger, run);
  if (!run.directory) return;
  const Path path = *run.directory / kLogName;
  file_.emplace(path, io::File::Mode::append);
  rewind(path, step);
  read_records(path, [&](const Record& record) {
    take_new(record, written_);
    for (Channel& channel : channels_) channel.send(record);
  });
}

void LogBook::write(Record record) {
  for (auto& value : record.values) {
    if (is_reserved(value.first)) value.first += '_';
  }
  record = take_new(std::move(record), written_);
  if (record.values.empty()) return;
  try {
    if (file_) file_->append_whole(line_of(record));
    is_failing_ = false;
  } catch (const FileError& error) {
    if (!std::exchange(is_failing_, true)) {
      TORCH_WARN("Training goes on, but Stoker ", error.what());
    }
  }
  for (Channel& channel : channels_) channel.send(record);
}

void LogBook::close() {
  for (Channel& channel : channels_) channel.close();
}

}  // namespace stoker::logging
