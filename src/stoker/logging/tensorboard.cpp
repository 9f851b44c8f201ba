#include <c10/util/Exception.h>

#include <chrono>

#include "stoker/io/bytes.h"
#include "stoker/io/checksum.h"
#include "stoker/io/file.h"
#include "stoker/logging.h"
#include "stoker/logging/json_lines.h"

namespace stoker {
namespace {

using io::bytes_of;

// The little of protocol buffers that an Event needs.

std::string varint(uint64_t number) {
  std::string bytes;
  for (; number >= 0x80; number >>= 7) bytes += static_cast<char>(number | 0x80);
  return bytes + static_cast<char>(number);
}

std::string field(int number, int64_t value) { return varint(number << 3) + varint(value); }
std::string field(int number, double value) { return varint(number << 3 | 1) + bytes_of(value); }
std::string field(int number, float value) { return varint(number << 3 | 5) + bytes_of(value); }

std::string field(int number, const std::string& value) {
  return varint(number << 3 | 2) + varint(value.size()) + value;
}

enum EventField { kWallTime = 1, kStep = 2, kFileVersion = 3, kSummary = 5 };
enum SummaryField { kValue = 1 };
enum ValueField { kTag = 1, kSimpleValue = 2 };

std::string with_checksum(const std::string& bytes) {
  return bytes + bytes_of<uint32_t>(std::rotr(io::crc32c(bytes), 15) + 0xa282ead8);
}

}  // namespace

/// What the latest file has, so that the next `fit` can add to it.
struct TensorBoardLogger::Written {
  /// Whether the file is as it was left, and the run has not gone back behind its last record.
  bool can_go_on(const Path& run_dir) const {
    if (std::error_code ignored; steps.empty() || file_size(path, ignored) != bytes) return false;
    const Path log = run_dir / logging::kLogName;
    if (!exists(log)) return false;
    bool is_in_log = false;
    logging::read_records_from(log, step, [&](const Record& record) {
      is_in_log = is_in_log || (record.step == step && record.time == time);
    });
    return is_in_log;
  }

  Path path;
  uintmax_t bytes = 0;
  LastSteps steps;
  int64_t step = 0;  ///< Of the last record.
  double time = 0;   ///< The same.
};

TensorBoardLogger::TensorBoardLogger(std::optional<Path> log_dir) : log_dir_(std::move(log_dir)) {}
TensorBoardLogger::~TensorBoardLogger() = default;

std::optional<LastSteps> TensorBoardLogger::begin(const RunInfo& run) {
  const Path folder =
      log_dir_.value_or(run.directory ? *run.directory / "tensorboard" : Path("runs") / run.id);
  io::make_directories(folder);
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  const std::string ending = ".stoker-" + run.id;
  std::error_code absent;
  if (run.directory && written_ && written_->path.native().ends_with(ending) &&
      equivalent(folder, written_->path.parent_path(), absent) && exists(written_->path) &&
      written_->can_go_on(*run.directory)) {
    file_ = std::make_unique<io::KeptFile>(written_->path);
    return written_->steps;
  }
  if (run.directory) {
    for (const Path& path : std::filesystem::directory_iterator(folder)) {
      if (path.native().ends_with(ending)) remove(path);
    }
  }
  // TensorBoard reads files in the order of their names, and does not look again at one that it has
  // read. So the name is new each time.
  const int64_t microseconds = std::chrono::duration_cast<std::chrono::microseconds>(now).count();
  const std::string stamp = std::to_string(microseconds);
  const std::string name = c10::str("events.out.tfevents.", stamp.substr(0, stamp.size() - 6), '.',
                                    stamp.substr(stamp.size() - 6), ending);
  written_ = std::make_unique<Written>(Written{.path = absolute(folder / name)});
  file_ = std::make_unique<io::KeptFile>(written_->path);
  write_event(field(kWallTime, static_cast<double>(microseconds) * 1e-6) +
              field(kFileVersion, "brain.Event:2"));
  return LastSteps();
}

void TensorBoardLogger::log(const Record& record) {
  std::string summary;
  for (const auto& [name, value] : record.values) {
    summary += field(kValue, field(kTag, name) + field(kSimpleValue, static_cast<float>(value)));
  }
  write_event(field(kWallTime, record.time) + field(kStep, record.step) + field(kSummary, summary));
  for (const auto& value : record.values) written_->steps[value.first] = record.step;
  written_->step = record.step;
  written_->time = record.time;
}

void TensorBoardLogger::end() {
  if (const auto file = std::move(file_)) file->restore();
}

void TensorBoardLogger::write_event(const std::string& event) {
  TORCH_CHECK(file_, "the TensorBoardLogger has not begun");
  const std::string framed = with_checksum(bytes_of<uint64_t>(event.size())) + with_checksum(event);
  file_->append(framed);
  written_->bytes += framed.size();
}

}  // namespace stoker
