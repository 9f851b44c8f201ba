#pragma once

#include <string>
#include <vector>

namespace stoker::distributed {

/// The parts of `text` between any of the `separators`, without spaces. Blank text has none.
inline std::vector<std::string> words_of(std::string_view text, std::string_view separators) {
  std::vector<std::string> words(1);
  for (const char c : text) {
    if (separators.find(c) != std::string_view::npos) {
      words.emplace_back();
    } else if (c != ' ') {
      words.back() += c;
    }
  }
  if (words.size() == 1 && words.front().empty()) words.clear();
  return words;
}

}  // namespace stoker::distributed
