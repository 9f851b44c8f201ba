#pragma once

// Configs from flags and from JSON. A config is any struct with an OptionTable.

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "stoker/core/options.h"

namespace stoker {

/// @cond internal
std::string options_to_json_text(const OptionValues& values);

/// Throws c10::ValueError or c10::TypeError unless the text is a JSON object of at most 1 MiB.
OptionValues options_from_json_text(std::string_view text);
/// @endcond

/// Writes a config, which is any struct with an OptionTable, as a JSON object.
template <class Config>
std::string config_to_json(const Config& config) {
  return options_to_json_text(Config::options().values_of(config));
}

/// Reads a config from a JSON object of at most 1 MiB. Options that it lacks keep their defaults.
/// Throws c10::ValueError or c10::TypeError for bad JSON, an unknown option or an invalid value.
template <class Config>
Config config_from_json(std::string_view text) {
  return Config::options().with({}, options_from_json_text(text));
}

/// @cond internal
/// A config, as an ArgumentParser sees it. `arguments_of(config)` makes one.
struct Arguments {
  OptionValues defaults;

  /// Throws c10::TypeError if the option cannot have a value of this type.
  std::function<void(std::string_view name, const OptionValue& value)> check_type;

  /// Throws unless the config is valid with these values. Returns what gives them to it.
  std::function<std::function<void()>(const OptionValues& values)> prepare;
};

template <class Config>
  requires requires { Config::options(); }
Arguments arguments_of(Config& config) {
  return {Config::options().values_of(config),
          [](std::string_view name, const OptionValue& value) {
            Config scratch{};
            Config::options().find(name).set(scratch, value);
          },
          [&config](const OptionValues& values) -> std::function<void()> {
            return
                [&config, changed = Config::options().with(config, values)] { config = changed; };
          }};
}
/// @endcond

/// Fills configs from flags, and from the JSON files that `--config` names. Flags win over files,
/// and later files over earlier ones.
///
///     ArgumentParser().add(mine).add(config, "accelerator").parse(argc, argv);
///
/// reads `--config run.json --batch-size 8 --accelerator.dtype=bf16 --no-accelerator.verbose`.
/// The configs must outlive the parser. Wrong input throws c10::ValueError and changes none.
class ArgumentParser {
 public:
  /// Takes any struct with an OptionTable, or an OptimizerConfig. Its present values are the
  /// defaults. With a `section`, its options are under that key in files and that prefix in flags.
  template <class Config>
  ArgumentParser& add(Config& config, std::string_view section = "") {
    return add_arguments(arguments_of(config), section);
  }

  /// Fills the configs from `main`'s arguments. Returns false, having printed the help, if that is
  /// what the flags ask for.
  [[nodiscard]] bool parse(int argc, const char* const* argv) const;

  /// Fills the configs from flags, without the program's name before them.
  [[nodiscard]] bool parse(const std::vector<std::string>& words) const;

  /// Fills the configs from one JSON file.
  void parse_json_file(const std::filesystem::path& file) const;

  /// The text that `--help` prints.
  std::string help() const;

 private:
  struct Option {
    std::string path;  ///< The section and the name.
    std::string name;
    OptionValue initial;
    size_t config;
  };

  class Reading;

  ArgumentParser& add_arguments(Arguments arguments, std::string_view section);

  std::vector<Arguments> configs_;
  std::vector<Option> options_;
};

}  // namespace stoker
