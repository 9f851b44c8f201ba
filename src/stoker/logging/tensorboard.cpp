#include <c10/util/Exception.h>

#include <chrono>

#include "stoker/io/bytes.h"
#include "stoker/io/checksum.h"
#include "stoker/io/file.h"
#include "stoker/logging.h"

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

TensorBoardLogger::TensorBoardLogger(std::optional<Path> log_dir) : log_dir_(std::move(log_dir)) {}
TensorBoardLogger::~TensorBoardLogger() = default;

std::optional<LastSteps> TensorBoardLogger::begin(const RunInfo& run) {
  const Path folder =
      log_dir_.value_or(run.directory ? *run.directory / "tensorboard" : Path("runs") / run.id);
  io::make_directories(folder);
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  const std::string ending = ".stoker-" + run.id;
  if (run.directory) {
    for (const Path& path : std::filesystem::directory_iterator(folder)) {
      if (path.native().ends_with(ending)) remove(path);
    }
  }
  // TensorBoard reads files in the order of their names, and does not look again at one that it has
  // read. So the name is new each time.
  const int64_t microseconds = std::chrono::duration_cast<std::chrono::microseconds>(now).count();
  const std::string stamp = std::to_string(microseconds);
  file_ = std::make_unique<io::KeptFile>(folder / c10::str("events.out.tfevents.",
                                                           stamp.substr(0, stamp.size() - 6), '.',
                                                           stamp.substr(stamp.size() - 6), ending));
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
}

void TensorBoardLogger::end() {
  if (const auto file = std::move(file_)) file->restore();
}

void TensorBoardLogger::write_event(const std::string& event) {
  TORCH_CHECK(file_, "the TensorBoardLogger has not begun");
  file_->append(with_checksum(bytes_of<uint64_t>(event.size())) + with_checksum(event));
}

}  // namespace stoker
