#include "stoker/core/json.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <unordered_set>

namespace stoker {
namespace {

class Parser {
 public:
  Parser(std::string_view text, int64_t most_values) : text_(text), most_values_(most_values) {}

  Json document() {
    if (next_is("\xff\xfe") || next_is("\xfe\xff")) fail("it is UTF-16; save it as UTF-8");
    take("\xef\xbb\xbf");
    skip_spaces();
    if (at_ == text_.size()) fail("it is empty");
    Json result = value(0);
    skip_spaces();
    if (at_ < text_.size()) fail("there is more after the end");
    return result;
  }

 private:
  [[noreturn]] void fail(const std::string& cause) const {
    const std::string_view before = text_.substr(0, at_);
    C10_THROW_ERROR(ValueError,
                    c10::str("invalid JSON at line ", std::ranges::count(before, '\n') + 1,
                             ", column ", at_ - before.rfind('\n'), ": ", cause));
  }

  unsigned char peek() const { return at_ < text_.size() ? text_[at_] : 0; }
  bool next_is(std::string_view word) const { return text_.substr(at_).starts_with(word); }

  bool take(std::string_view word) {
    const bool found = next_is(word);
    if (found) at_ += word.size();
    return found;
  }

  void skip_spaces() {
    at_ = std::min(text_.find_first_not_of(" \t\r\n", at_), text_.size());
    if (next_is("//") || next_is("/*") || next_is("#"))
      fail("JSON has no comments; remove this one");
  }

  bool take_after_spaces(std::string_view word) {
    skip_spaces();
    return take(word);
  }

  void count_value() {
    if (++values_ > most_values_) fail(c10::str("it has more than ", most_values_, " values"));
  }

  Json value(int depth) {
    count_value();
    skip_spaces();
    if (peek() == '{' || peek() == '[') {
      if (depth == Json::kMaxDepth) fail(c10::str("it is nested more than ", depth, " deep"));
      return text_[at_++] == '{' ? object(depth + 1) : array(depth + 1);
    }
    if (take("\"")) return string();
    if (take("true")) return true;
    if (take("false")) return false;
    if (take("null")) return {};
    return number();
  }

  Json array(int depth) {
    Json::Array entries;
    if (take_after_spaces("]")) return entries;
    do {
      entries.push_back(value(depth));
    } while (take_after_spaces(","));
    if (!take("]")) fail("expected ',' or ']'");
    return entries;
  }

  Json object(int depth) {
    Json::Object entries;
    std::unordered_set<std::string> keys;
    if (take_after_spaces("}")) return entries;
    do {
      if (!take_after_spaces("\""))
        fail("expected a key in double quotes, and no comma before '}'");
      count_value();
      std::string key = string();
      if (!keys.insert(key).second) fail("the key '" + key + "' is given twice");
      if (!take_after_spaces(":")) fail("expected ':'");
      entries.emplace_back(std::move(key), value(depth));
    } while (take_after_spaces(","));
    if (!take("}")) fail("expected ',' or '}'");
    return entries;
  }

  Json number() {
    const size_t end = std::min(text_.find_first_not_of("+-.0123456789eE", at_), text_.size());
    const std::string_view digits = text_.substr(at_, end - at_).substr(next_is("-") ? 1 : 0);
    const auto is_digit = [&](size_t i) {
      return i < digits.size() && std::isdigit(digits[i]) != 0;
    };
    const size_t point = digits.find('.');
    if ((digits.starts_with('0') && is_digit(1)) ||
        (point != std::string_view::npos && (point == 0 || !is_digit(point + 1)))) {
      fail("a number needs a digit on each side of its point, and no leading zero");
    }
    const auto read = [&](auto& number) {
      const auto result = std::from_chars(text_.data() + at_, text_.data() + end, number);
      if (result.ec != std::errc() || result.ptr != text_.data() + end) return false;
      at_ = end;
      return true;
    };
    if (int64_t whole = 0; read(whole)) return whole;
    if (double real = 0; read(real)) return real;
    fail("expected a finite number, text in double quotes, true, false, null, a list or an object");
  }

  std::string string() {
    std::string text;
    while (!take("\"")) {
      if (peek() < ' ') fail("the text lacks its closing quote, or holds a control character");
      if (take("\\")) {
        escape(text);
      } else {
        character(text);
      }
    }
    return text;
  }

  void character(std::string& text) {
    const unsigned char lead = peek();
    const int length = lead < 0x80 ? 1 : lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
    uint32_t point = length == 1 ? lead : lead & 0xffU >> (length + 1);
    const std::string_view bytes = text_.substr(at_, length);
    for (const char byte : bytes.substr(1)) point = point << 6 | (byte & 0x3fU);
    // Only the one right spelling of a character is encoded to itself.
    if (!is_character(point) || utf8(point) != bytes) fail("it is not UTF-8; save it as that");
    text += bytes;
    at_ += length;
  }

  void escape(std::string& text) {
    if (const size_t simple = std::string_view("\"\\/bfnrt").find(static_cast<char>(peek()));
        simple != std::string_view::npos) {
      text += "\"\\/\b\f\n\r\t"[simple];
      ++at_;
      return;
    }
    uint32_t point = code_unit();
    if (point >> 10 == 0xd800 >> 10 && take("\\")) {
      const uint32_t low = code_unit();
      if (low >> 10 == 0xdc00 >> 10) point = 0x10000 + ((point & 0x3ff) << 10 | (low & 0x3ff));
    }
    if (!is_character(point)) fail("half of a surrogate pair is missing");
    text += utf8(point);
  }

  uint32_t code_unit() {
    uint32_t unit = 0;
    const std::string_view digits = take("u") ? text_.substr(at_, 4) : std::string_view();
    if (digits.size() < 4 ||
        std::from_chars(digits.begin(), digits.end(), unit, 16).ptr != digits.end()) {
      fail(R"(an unknown escape; write a backslash as \\)");
    }
    at_ += 4;
    return unit;
  }

  static bool is_character(uint32_t point) {
    return point < 0x110000 && point >> 11 != 0xd800 >> 11;
  }

  static std::string utf8(uint32_t point) {
    if (point < 0x80) return {static_cast<char>(point)};
    const int length = point < 0x800 ? 2 : point < 0x10000 ? 3 : 4;
    std::string bytes(length, 0);
    for (int i = length - 1; i > 0; --i, point >>= 6)
      bytes[i] = static_cast<char>(0x80 | (point & 0x3f));
    bytes[0] = static_cast<char>(0xff00 >> length | point);
    return bytes;
  }

  std::string_view text_;
  int64_t most_values_;
  size_t at_ = 0;
  int64_t values_ = 0;
};

struct Writer {
  void operator()(std::monostate /*null*/) { text += "null"; }
  void operator()(bool flag) { text += flag ? "true" : "false"; }
  void operator()(int64_t whole) { text += std::to_string(whole); }

  void operator()(double real) {
    TORCH_CHECK_VALUE(std::isfinite(real), "JSON cannot hold ", real, "; use a finite number");
    std::array<char, 32> digits{};
    const std::string_view shortest(digits.begin(),
                                    std::to_chars(digits.begin(), digits.end(), real).ptr);
    text += shortest;
    if (shortest.find_first_of(".e") == std::string_view::npos) text += ".0";
  }

  void operator()(const std::string& string) {
    text += '"';
    for (const unsigned char byte : string) {
      if (byte < ' ') {
        text += {'\\', 'u', '0', '0', "01"[byte >> 4], "0123456789abcdef"[byte & 15]};
        continue;
      }
      if (byte == '"' || byte == '\\') text += '\\';
      text += static_cast<char>(byte);
    }
    text += '"';
  }

  void operator()(const Json::Array& entries) {
    text += '[';
    for (const Json& entry : entries) {
      if (&entry != entries.data()) text += ", ";
      std::visit(*this, entry.value());
    }
    text += ']';
  }

  void operator()(const Json::Object& entries) {
    text += '{';
    margin += indent;
    for (const auto& entry : entries) {
      if (&entry != entries.data()) text += indent > 0 ? "," : ", ";
      new_line();
      (*this)(entry.first);
      text += ": ";
      std::visit(*this, entry.second.value());
    }
    margin -= indent;
    if (!entries.empty()) new_line();
    text += '}';
  }

  void new_line() {
    if (indent > 0) text += '\n' + std::string(margin, ' ');
  }

  int indent;
  int margin = 0;
  std::string text;
};

}  // namespace

Json Json::parse(std::string_view text, int64_t most_values) {
  return Parser(text, most_values).document();
}

std::string Json::dump(int indent) const {
  Writer writer{indent};
  std::visit(writer, value_);
  return std::move(writer.text);
}

}  // namespace stoker
