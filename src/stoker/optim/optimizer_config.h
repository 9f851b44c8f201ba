#pragma once

#include "stoker/optimizers.h"

namespace stoker {

/// The names of the options of all of Stoker's optimizers, each once.
std::vector<std::string> optimizer_option_names();

/// Throws if the config names one of Stoker's optimizers, and has an option that does not suit it.
/// Any other name may be a registered one, so is left to the factory.
void check_options(const OptimizerConfig& config);

}  // namespace stoker
