#pragma once

// Options to and from JSON.

#include "stoker/arguments.h"
#include "stoker/core/json.h"

namespace stoker {

inline constexpr size_t kMaxConfigBytes = size_t{1} << 20;

/// Throws c10::ValueError for text that is not JSON, or is over `kMaxConfigBytes`.
Json parse_config(std::string_view text);

/// An object's entries, with their keys in lower case. Throws unless `json` is an object.
Json::Object config_entries(const Json& json);

OptionValue option_from_json(std::string_view name, const Json& json);
OptionValues options_from_json(const Json& json);
Json::Object options_to_json(const OptionValues& values);

}  // namespace stoker
