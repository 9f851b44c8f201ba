#pragma once

#include <string_view>
#include <variant>
#include <vector>

#include "stoker/kernels/update.h"
#include "stoker/optim/matrix_rules.h"

namespace stoker::optim {

/// An optimizer's rule, with the settings of one parameter group.
using Algorithm = std::variant<rules::AdamW, rules::Lion, rules::SGD, rules::RMSProp,
                               rules::Adafactor, rules::Muon>;

template <class Rule>
concept Elementwise = std::is_constructible_v<kernels::Rule, Rule>;

/// Each algorithm, with its defaults.
const std::vector<Algorithm>& all_algorithms();

std::string_view name_of(const Algorithm& algorithm);

/// Throws c10::ValueError, with the nearest name, if there is none.
const Algorithm& algorithm_named(std::string_view name);

OptionValues options_of(const Algorithm& algorithm);

/// Throws, naming the option, if one is unknown or if the result is not valid.
Algorithm with_options(const Algorithm& algorithm, const OptionValues& values);

void validate(const Algorithm& algorithm);

}  // namespace stoker::optim
