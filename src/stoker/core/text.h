#pragma once

#include <span>
#include <string>
#include <string_view>

namespace stoker {

std::string lower_case(std::string_view text);

/// The candidate that is fewest edits away from `word`, for "did you mean" messages.
std::string_view nearest(std::string_view word, std::span<const std::string_view> candidates);

/// A byte count for people: "1.50 GiB".
std::string format_bytes(double bytes);

}  // namespace stoker
