#pragma once

// JSON, written out here so that building Stoker needs nothing but torch, even offline.

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

namespace stoker {

class Json {
 public:
  using Array = std::vector<Json>;
  using Object = std::vector<std::pair<std::string, Json>>;  ///< Keeps its order.
  using Value = std::variant<std::monostate, bool, int64_t, double, std::string, Array, Object>;

  static constexpr int kMaxDepth = 64;
  /// Keys count too. A value takes up to twenty times as much memory as its text.
  static constexpr int64_t kMaxValues = 8'000'000;
  static constexpr int64_t kAnyNumber = INT64_MAX;

  Json() = default;
  template <class Kind>
    requires(!std::is_same_v<Kind, Json> && std::is_convertible_v<Kind, Value>)
  Json(Kind value) : value_(std::move(value)) {}

  /// Reads UTF-8, with or without a byte order mark. Throws c10::ValueError, with the line and
  /// column, for anything that is not JSON, a repeated key, nesting beyond `kMaxDepth`, or more
  /// than `most_values`.
  static Json parse(std::string_view text, int64_t most_values = kMaxValues);

  /// One line, or with `indent`, a line for each entry of an object. Numbers read back exactly.
  /// Throws c10::ValueError for one that is not finite.
  std::string dump(int indent = 0) const;

  const Value& value() const { return value_; }

  /// The value, if it is a `Kind`. Else null.
  template <class Kind>
  const Kind* as() const {
    return std::get_if<Kind>(&value_);
  }

  bool is_null() const { return as<std::monostate>() != nullptr; }

 private:
  Value value_;
};

}  // namespace stoker
