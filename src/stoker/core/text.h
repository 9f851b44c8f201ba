#pragma once

#include <span>
#include <string>
#include <string_view>

namespace stoker {

std::string lower_case(std::string_view text);

/// In lower case and without spaces, '-' or '_', so that "One-Cycle" is "onecycle".
std::string plain_name(std::string_view name);

/// Throws c10::ValueError for an unknown `name` of some `kind`, with the nearest and all `known`
/// ones.
[[noreturn]] void refuse_name(std::string_view kind, std::string_view name,
                              std::span<const std::string_view> known);

/// The candidate that is fewest edits away from `word`, for "did you mean" messages.
std::string_view nearest(std::string_view word, std::span<const std::string_view> candidates);

}  // namespace stoker
