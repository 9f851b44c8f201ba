#pragma once

#include "stoker/distributed.h"

namespace stoker::distributed {

inline constexpr std::array<std::string_view, 5> kAxisNames{"dp", "fsdp", "ep", "tp", "sp"};

inline std::string_view name_of(Axis axis) { return kAxisNames[static_cast<size_t>(axis)]; }

/// In any letter case. Throws c10::ValueError for an unknown one.
Axis axis_named(std::string_view name);

/// The axes other than these.
Axes axes_but(const Axes& axes);

/// The fields of `text` between any of the `separators`, without spaces. Blank text has none.
std::vector<std::string> tokenize(std::string_view text, std::string_view separators);

}  // namespace stoker::distributed
