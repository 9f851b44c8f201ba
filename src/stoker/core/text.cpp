#include "stoker/core/text.h"

#include <c10/util/Exception.h>
#include <torch/csrc/jit/frontend/edit_distance.h>

#include <algorithm>
#include <cctype>

namespace stoker {
std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) {
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  }
  return lower;
}

std::string plain_name(std::string_view name) {
  std::string plain = lower_case(name);
  std::erase_if(plain, [](char letter) { return letter == ' ' || letter == '-' || letter == '_'; });
  return plain;
}

void refuse_name(std::string_view kind, std::string_view name,
                 std::span<const std::string_view> known) {
  C10_THROW_ERROR(ValueError,
                  c10::str("unknown ", kind, " '", name, "'; did you mean '", nearest(name, known),
                           "'? The choices are ", c10::Join(", ", known)));
}

std::string_view nearest(std::string_view word, std::span<const std::string_view> candidates) {
  const std::string lower = lower_case(word);
  const auto best = std::ranges::min_element(candidates, {}, [&](std::string_view candidate) {
    return torch::jit::ComputeEditDistance(lower.c_str(), std::string(candidate).c_str(),
                                           /*maxEditDistance=*/0);
  });
  return best == candidates.end() ? std::string_view{} : *best;
}

}  // namespace stoker
