#pragma once

// Options to and from JSON, and from a command line, where nothing tells text from a number.

#include "stoker/arguments.h"
#include "stoker/core/json.h"
#include "stoker/core/overloaded.h"

namespace stoker {

/// The value as a Json or a State.
template <class Node>
Node option_as(const OptionValue& value) {
  return std::visit(Overloaded{[](const auto& plain) -> Node { return plain; },
                               [](const std::vector<std::string>& texts) -> Node {
                                 return std::vector<Node>(texts.begin(), texts.end());
                               },
                               [](const Numbers& numbers) -> Node {
                                 std::vector<Node> list;
                                 for (const auto& number : numbers) {
                                   number ? list.emplace_back(*number) : list.emplace_back();
                                 }
                                 return list;
                               }},
                    value);
}

inline constexpr size_t kMaxConfigBytes = size_t{1} << 20;

/// Throws c10::ValueError for text that is not JSON, or is over `kMaxConfigBytes`.
Json parse_config(std::string_view text);

/// An object's entries, with their keys in lower case. Throws unless `json` is an object.
Json::Object config_entries(const Json& json);

OptionValue option_from_json(std::string_view name, const Json& json);
OptionValues options_from_json(const Json& json);
Json::Object options_to_json(const OptionValues& values);

/// What `text` spells: None or null, True or False in any letter case, a number, or else text.
OptionValue option_from_text(std::string_view text);

/// No word is True, as for a switch. Several words are a list of numbers or of texts.
OptionValue option_from_words(std::span<const std::string> words);

/// True, yes, on or 1, or their opposites, in any letter case.
std::optional<bool> switch_from_text(std::string_view text);

/// The name of the option that a key or a flag spells: "Max-Grad-Norm" is "max_grad_norm".
std::string option_name(std::string_view spelling);

}  // namespace stoker
