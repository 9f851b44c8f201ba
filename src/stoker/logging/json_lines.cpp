#include "stoker/logging/json_lines.h"

#include <cmath>

#include "stoker/io/file.h"
#include "stoker/io/json_fields.h"

namespace stoker::logging {
namespace {

constexpr int64_t kLogEndingBytes = 4096;

std::optional<double> number_in(const Json& json) {
  if (const auto* whole = json.as<int64_t>()) return *whole;
  if (const auto* real = json.as<double>()) return *real;
  return json.is_null() ? std::optional<double>(NAN) : std::nullopt;
}

std::optional<Record> record_in(std::string_view line) {
  if (line.size() > kMaxLineBytes) return std::nullopt;
  try {
    const Json json = Json::parse(line);
    Record record{.step = io::field<int64_t>(json, "step")};
    for (const auto& [name, value] : *json.as<Json::Object>()) {
      const std::optional<double> number = number_in(value);
      if (name == "epoch" && value.as<int64_t>()) record.epoch = *value.as<int64_t>();
      if (name == "time" && number) record.time = *number;
      if (number && !is_reserved(name)) record.values.emplace_back(name, *number);
    }
    return record;
  } catch (const c10::ValueError&) {
    return std::nullopt;
  }
}

std::string text_from(const io::File& file, const Path& path, int64_t offset) {
  return io::reading(path, [&] {
    const int64_t size = file.size();
    TORCH_CHECK_VALUE(size - offset <= kMaxLogBytes, "it has ", size, " bytes, and the limit is ",
                      kMaxLogBytes);
    return file.read(offset, size - offset);
  });
}

/// With its line ending, if it has one.
std::string_view first_line(std::string_view text) {
  return text.substr(0, std::min(text.find('\n'), text.size() - 1) + 1);
}

int64_t for_each_record(std::string_view rest, c10::function_ref<void(const Record&)> take) {
  int64_t unreadable = 0;
  while (!rest.empty()) {
    const std::string_view line = first_line(rest);
    rest.remove_prefix(line.size());
    if (line.find_first_not_of(" \t\r\n") == std::string_view::npos) continue;
    const std::optional<Record> record = record_in(line);
    record ? take(*record) : void(++unreadable);
  }
  return unreadable;
}

struct LogEnding {
  int64_t offset = 0;
  std::string text;
};

/// Only Stoker's own records are sure to be in order. A user may add lines for any step.
std::optional<Record> own_record_in(std::string_view line) {
  std::optional<Record> record = record_in(line);
  return record && record->epoch > 0 && record->time > 0 ? record : std::nullopt;
}

/// The file from the line of one of Stoker's records before `step`, or else all of it.
LogEnding ending_with(const Path& path, int64_t step) {
  const io::File file(path, io::File::Mode::read);
  for (int64_t bytes = kLogEndingBytes; step > 0 && bytes < file.size(); bytes *= 4) {
    const int64_t offset = file.size() - bytes;
    const std::string text = text_from(file, path, offset);
    std::string_view rest = text;
    rest.remove_prefix(first_line(rest).size());  // Its start may be missing.
    std::optional<Record> first;
    while (!rest.empty() && !(first = own_record_in(first_line(rest)))) {
      rest.remove_prefix(first_line(rest).size());
    }
    if (first && first->step < step) {
      return {offset + std::ssize(text) - std::ssize(rest), std::string(rest)};
    }
  }
  return {0, text_from(file, path, 0)};
}

}  // namespace

bool is_reserved(std::string_view name) {
  return name == "step" || name == "epoch" || name == "time";
}

std::string line_of(const Record& record) {
  Json::Object entries{{"step", record.step}, {"epoch", record.epoch}};
  const auto add = [&](const std::string& name, double value) {
    entries.emplace_back(name, Json());
    if (std::isfinite(value)) entries.back().second = value;
  };
  add("time", record.time);
  for (const auto& [name, value] : record.values) add(name, value);
  return Json(std::move(entries)).dump() + "\n";
}

int64_t read_records(const Path& path, c10::function_ref<void(const Record&)> take) {
  return for_each_record(text_from(io::File(path, io::File::Mode::read), path, 0), take);
}

void read_records_from(const Path& path, int64_t step,
                       c10::function_ref<void(const Record&)> take) {
  for_each_record(ending_with(path, step).text, [&](const Record& record) {
    if (record.step >= step) take(record);
  });
}

void rewind(const Path& path, int64_t step) {
  const auto [offset, text] = ending_with(path, step);
  std::string_view rest = text;
  while (!rest.empty()) {
    const std::string_view line = first_line(rest);
    const std::optional<Record> record = record_in(line);
    if (record ? record->step > step : step == 0 || !line.ends_with('\n')) break;
    rest.remove_prefix(line.size());
  }
  io::File file(path, io::File::Mode::append);
  if (!rest.empty()) {
    io::File(path.string() + ".abandoned", io::File::Mode::append).write(rest);
    file.truncate(offset + std::ssize(text) - std::ssize(rest));
  } else if (!text.empty() && !text.ends_with('\n')) {
    file.write("\n");
  }
}

const LastSteps& LastStepsReader::read(const Path& path) {
  const io::File file(path, io::File::Mode::read);
  Known& known = files_[path];
  const int64_t kept = std::ssize(known.ending);
  if (file.size() < known.bytes || file.read(known.bytes - kept, kept) != known.ending) known = {};
  const std::string text = text_from(file, path, known.bytes);
  for_each_record(text, [&](const Record& record) {
    for (const auto& value : record.values) {
      int64_t& last = known.steps.try_emplace(value.first, record.step).first->second;
      last = std::max(last, record.step);
    }
  });
  known.bytes += std::ssize(text);
  const int64_t ending = std::min(known.bytes, kLogEndingBytes);
  known.ending = file.read(known.bytes - ending, ending);
  return known.steps;
}

}  // namespace stoker::logging
