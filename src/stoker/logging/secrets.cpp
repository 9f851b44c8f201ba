#include "stoker/logging/secrets.h"

#include <algorithm>
#include <array>

#include "stoker/core/text.h"

namespace stoker::logging {
namespace {

constexpr std::string_view kHidden = "***";
constexpr std::string_view kSpaces = " \t\r\n";

/// How much of `rest` is a secret, going by the text that comes `before` it.
size_t length_of_secret(std::string_view before, std::string_view rest) {
  // A password may hold any character, so it goes up to the last '@'.
  if (before.ends_with("://")) {
    const size_t end = rest.substr(0, rest.find_first_of(kSpaces)).rfind('@');
    return end == std::string_view::npos ? 0 : end;
  }
  const bool is_value =
      before.ends_with('=') && names_a_secret(before.substr(before.find_last_of(" \t\n?&;(,") + 1));
  if (!is_value && !before.ends_with("Bearer ")) return 0;
  const bool is_quoted = rest.starts_with('\'') || rest.starts_with('"');
  const size_t end = is_quoted ? rest.find(rest[0], 1) : rest.find_first_of(" \t\r\n&");
  return end == std::string_view::npos ? rest.size() : end + (is_quoted ? 1 : 0);
}

}  // namespace

bool names_a_secret(std::string_view name) {
  constexpr auto kWords = std::to_array<std::string_view>(
      {"token", "tkn", "key", "passw", "secret", "credential", "signature", "authorization"});
  const std::string lower = lower_case(name);
  return lower == "auth" || lower == "pwd" || lower == "sig" ||
         std::ranges::any_of(kWords,
                             [&](auto word) { return lower.find(word) != std::string::npos; });
}

std::string without_secrets(std::string_view text) {
  std::string shown;
  while (!text.empty()) {
    if (const size_t length = length_of_secret(shown, text); length > 0) {
      shown += kHidden;
      text.remove_prefix(length);
    } else {
      shown += text.front();
      text.remove_prefix(1);
    }
  }
  return shown;
}

}  // namespace stoker::logging
