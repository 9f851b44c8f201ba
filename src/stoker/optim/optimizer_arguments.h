#pragma once

#include "stoker/core/argument_parser.h"
#include "stoker/optim/optimizer_config.h"

namespace stoker {

/// The names of the options of all of Stoker's optimizers, each once.
std::vector<std::string> optimizer_option_names();

/// Throws if the config names one of Stoker's optimizers, and has an option that does not suit it.
/// Any other name may be a registered one, so is left to the factory.
void check_options(const OptimizerConfig& config);

/// For an ArgumentParser: "name", those options, and the scheduler's under "scheduler".
Arguments arguments_of(OptimizerConfig& config);

}  // namespace stoker
