#include "stoker/logging/json_lines.h"

#include <cmath>

#include "stoker/io/file.h"
#include "stoker/io/json_fields.h"

namespace stoker::logging {
namespace {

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

std::string text_of(const Path& path) {
  return io::reading(path, [&] { return io::read_file(path, kMaxLogBytes); });
}

/// With its line ending, if it has one.
std::string_view first_line(std::string_view text) {
  return text.substr(0, std::min(text.find('\n'), text.size() - 1) + 1);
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
  const std::string text = text_of(path);
  int64_t unreadable = 0;
  for (std::string_view rest = text; !rest.empty();) {
    const std::string_view line = first_line(rest);
    rest.remove_prefix(line.size());
    if (line.find_first_not_of(" \t\r\n") == std::string_view::npos) continue;
    const std::optional<Record> record = record_in(line);
    record ? take(*record) : void(++unreadable);
  }
  return unreadable;
}

void rewind(const Path& path, int64_t step) {
  const std::string text = text_of(path);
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
    file.truncate(std::ssize(text) - std::ssize(rest));
  } else if (!text.empty() && !text.ends_with('\n')) {
    file.write("\n");
  }
}

}  // namespace stoker::logging
