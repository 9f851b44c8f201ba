#include "stoker/core/option_json.h"

#include <algorithm>
#include <unordered_set>

#include "stoker/core/overloaded.h"
#include "stoker/core/text.h"

namespace stoker {
namespace {

/// Cut before any byte beyond ASCII, so that no character is split.
std::string excerpt(const Json& json) {
  const std::string text = json.dump();
  size_t length = 0;
  while (length < std::min<size_t>(text.size(), 80) && (text[length] & 0x80) == 0) ++length;
  return text.substr(0, length) + (length < text.size() ? "..." : "");
}

OptionValue list_from_json(std::string_view name, const Json::Array& entries) {
  std::vector<std::string> texts;
  Numbers numbers;
  for (const Json& entry : entries) {
    if (const auto* text = entry.as<std::string>()) texts.push_back(*text);
    if (const auto* whole = entry.as<int64_t>()) numbers.emplace_back(*whole);
    if (const auto* real = entry.as<double>()) numbers.emplace_back(*real);
    if (entry.is_null()) numbers.emplace_back();
  }
  if (texts.size() == entries.size()) return texts;
  TORCH_CHECK_TYPE(numbers.size() == entries.size(), name,
                   " must be a list of numbers or a list of texts, but got ", excerpt(entries));
  return numbers;
}

Json to_json(const OptionValue& value) {
  return std::visit(Overloaded{[](const auto& plain) -> Json { return plain; },
                               [](const std::vector<std::string>& texts) -> Json {
                                 return Json::Array(texts.begin(), texts.end());
                               },
                               [](const Numbers& numbers) -> Json {
                                 Json::Array entries;
                                 for (const auto& number : numbers) {
                                   number ? entries.emplace_back(*number) : entries.emplace_back();
                                 }
                                 return entries;
                               }},
                    value);
}

}  // namespace

Json parse_config(std::string_view text) {
  TORCH_CHECK_VALUE(text.size() <= kMaxConfigBytes, "a config may have at most ", kMaxConfigBytes,
                    " bytes, but this has more; is it the right file?");
  return Json::parse(text);
}

Json::Object config_entries(const Json& json) {
  const auto* object = json.as<Json::Object>();
  TORCH_CHECK_TYPE(object, "a config must be a JSON object, but got ", excerpt(json));
  Json::Object entries = *object;
  std::unordered_set<std::string> seen;
  for (auto& [key, value] : entries) {
    key = lower_case(key);
    TORCH_CHECK_VALUE(seen.insert(key).second, "'", key,
                      "' is given twice, in different letter case; keep one");
  }
  return entries;
}

OptionValue option_from_json(std::string_view name, const Json& json) {
  return std::visit(
      Overloaded{[](const auto& plain) -> OptionValue { return plain; },
                 [&](const Json::Array& entries) { return list_from_json(name, entries); },
                 [&](const Json::Object& /*entries*/) -> OptionValue {
                   TORCH_CHECK_TYPE(false, name, " cannot be an object, but got ", excerpt(json));
                 }},
      json.value());
}

OptionValues options_from_json(const Json& json) {
  OptionValues values;
  for (const auto& [key, value] : config_entries(json)) {
    values.emplace_back(key, option_from_json(key, value));
  }
  return values;
}

Json::Object options_to_json(const OptionValues& values) {
  Json::Object entries;
  for (const auto& [name, value] : values) entries.emplace_back(name, to_json(value));
  return entries;
}

std::string options_to_json_text(const OptionValues& values) {
  return Json(options_to_json(values)).dump(2);
}

OptionValues options_from_json_text(std::string_view text) {
  return options_from_json(parse_config(text));
}

}  // namespace stoker
