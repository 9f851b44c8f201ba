#include "stoker/core/option_formats.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <unordered_set>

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

/// As Python reads one: with a sign of either kind, and with underscores between digits.
template <class Number>
std::optional<Number> number_in(std::string_view text) {
  const auto is_digit = [&](size_t i) {
    return i < text.size() && std::isdigit(static_cast<unsigned char>(text[i])) != 0;
  };
  std::string plain;
  for (size_t i = text.starts_with('+') && !text.starts_with("+-") ? 1 : 0; i < text.size(); ++i) {
    if (text[i] != '_' || !is_digit(i - 1) || !is_digit(i + 1)) plain += text[i];
  }
  Number number{};
  const char* end = plain.data() + plain.size();
  const auto result = std::from_chars(plain.data(), end, number);
  return result.ec == std::errc() && result.ptr == end ? std::optional(number) : std::nullopt;
}

bool is_none(std::string_view text) {
  const std::string lower = lower_case(text);
  return lower == "none" || lower == "null";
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
  for (const auto& [name, value] : values) entries.emplace_back(name, option_as<Json>(value));
  return entries;
}

std::string options_to_json_text(const OptionValues& values) {
  return Json(options_to_json(values)).dump(2);
}

OptionValues options_from_json_text(std::string_view text) {
  return options_from_json(parse_config(text));
}

OptionValue option_from_text(std::string_view text) {
  if (is_none(text)) return {};
  if (const std::string lower = lower_case(text); lower == "true" || lower == "false") {
    return lower == "true";
  }
  if (const std::optional<int64_t> whole = number_in<int64_t>(text)) return *whole;
  if (const std::optional<double> real = number_in<double>(text)) return *real;
  return std::string(text);
}

OptionValue option_from_words(std::span<const std::string> words) {
  if (words.empty()) return true;
  if (words.size() == 1) return option_from_text(words[0]);
  Numbers numbers;
  for (const std::string& word : words) {
    if (!numbers.emplace_back(number_in<double>(word)) && !is_none(word)) {
      return std::vector(words.begin(), words.end());
    }
  }
  return numbers;
}

std::optional<bool> switch_from_text(std::string_view text) {
  const std::string word = lower_case(text);
  if (word == "true" || word == "yes" || word == "on" || word == "1") return true;
  if (word == "false" || word == "no" || word == "off" || word == "0") return false;
  return std::nullopt;
}

std::string option_name(std::string_view spelling) {
  std::string name = lower_case(spelling);
  std::ranges::replace(name, '-', '_');
  return name;
}

}  // namespace stoker
