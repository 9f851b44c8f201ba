#include "stoker/trainer.h"

namespace stoker {

const OptionTable<TrainerConfig>& TrainerConfig::options() {
  using Config = TrainerConfig;
  const Requirement named{"a path",
                          [](const OptionValue& path) { return path != OptionValue(""); }};
  static const OptionTable<Config> table{
      {"epochs", &Config::epochs, at_least(0)},
      {"max_updates", &Config::max_updates, at_least(0)},
      {"run_dir", &Config::run_dir, named},
      {"checkpoint_path", &Config::checkpoint_path, named},
      {"save_every", &Config::save_every, at_least(1)},
      {"val_every", &Config::val_every, at_least(1)},
      {"log_every", &Config::log_every, at_least(1)},
      {"keep_last", &Config::keep_last, at_least(1)},
      {"early_stopping_patience", &Config::early_stopping_patience, at_least(0)},
      {"monitor", &Config::monitor},
      {"mode", &Config::mode, one_of({"min", "max", {}})},
      {"min_delta", &Config::min_delta, at_least(0)},
      {"resume", &Config::resume},
  };
  return table;
}

void TrainerConfig::check_together() const {
  TORCH_CHECK_VALUE(run_dir || !save_every, "save_every=", save_every.value_or(0),
                    " needs somewhere to save; set run_dir");
}

}  // namespace stoker
