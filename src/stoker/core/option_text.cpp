#include "stoker/core/option_text.h"

#include <algorithm>
#include <cctype>
#include <charconv>

#include "stoker/core/text.h"

namespace stoker {
namespace {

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
