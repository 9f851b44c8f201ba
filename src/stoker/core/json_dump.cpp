#include <c10/util/Exception.h>

#include <array>
#include <charconv>
#include <cmath>

#include "stoker/core/json.h"

namespace stoker {
namespace {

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

std::string Json::dump(int indent) const {
  Writer writer{indent};
  std::visit(writer, value_);
  return std::move(writer.text);
}

}  // namespace stoker
