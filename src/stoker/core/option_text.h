#pragma once

// Options as they are typed on a command line, where nothing tells text from a number.

#include "stoker/core/options.h"

namespace stoker {

/// What `text` spells: None or null, True or False in any letter case, a number, or else text.
OptionValue option_from_text(std::string_view text);

/// No word is True, as for a switch. Several words are a list of numbers or of texts.
OptionValue option_from_words(std::span<const std::string> words);

/// True, yes, on or 1, or their opposites, in any letter case.
std::optional<bool> switch_from_text(std::string_view text);

/// The name of the option that a key or a flag spells: "Max-Grad-Norm" is "max_grad_norm".
std::string option_name(std::string_view spelling);

}  // namespace stoker
