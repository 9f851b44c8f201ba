#pragma once

// Reads the fields of JSON that came from a file.

#include <c10/util/Exception.h>

#include <algorithm>

#include "stoker/core/json.h"

namespace stoker::io {

/// Null unless `json` is an object with that key.
inline const Json* find(const Json& json, std::string_view key) {
  const auto* object = json.as<Json::Object>();
  if (!object) return nullptr;
  const auto found = std::ranges::find(*object, key, &Json::Object::value_type::first);
  return found == object->end() ? nullptr : &found->second;
}

/// Throws c10::ValueError, naming `what`, unless `json` is there and is a `Kind`.
template <class Kind>
const Kind& expect(const Json* json, std::string_view what) {
  const Kind* value = json ? json->as<Kind>() : nullptr;
  TORCH_CHECK_VALUE(value, "'", what, "' is ", json ? "of the wrong kind" : "missing");
  return *value;
}

template <class Kind>
const Kind& field(const Json& json, std::string_view key) {
  return expect<Kind>(find(json, key), key);
}

}  // namespace stoker::io
