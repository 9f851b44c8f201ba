#pragma once

#include <c10/util/Exception.h>

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "stoker/core/text.h"

namespace stoker {

/// An option's value as it arrives from Python or a file. The first alternative is None.
using OptionValue =
    std::variant<std::monostate, bool, int64_t, double, std::string, std::vector<std::string>>;

/// The value as a user would type it.
std::string to_text(const OptionValue& value);

/// Converts `value` to a field's type, or throws c10::TypeError naming the option.
void assign(std::string_view name, const OptionValue& value, bool& field);
void assign(std::string_view name, const OptionValue& value, int64_t& field);
void assign(std::string_view name, const OptionValue& value, double& field);
void assign(std::string_view name, const OptionValue& value, std::string& field);
void assign(std::string_view name, const OptionValue& value, OptionValue& field);

/// What a value must satisfy, and the words that say so after "must be".
struct Requirement {
  std::string wording;
  std::function<bool(const OptionValue&)> holds;

  /// Throws c10::ValueError unless the requirement holds.
  void check(std::string_view name, const OptionValue& value) const;
};

/// A finite number that is `least` or more.
Requirement at_least(int64_t least);
Requirement one_of(std::vector<OptionValue> choices);

/// The options of a config struct, by name. The struct gives their types and defaults, so that
/// each option is declared once for every language.
template <class Config>
class OptionTable {
 public:
  struct Option {
    template <class Field>
    Option(std::string_view name, Field Config::* member, Requirement requirement = {})
        : name(name),
          get([member](const Config& config) { return OptionValue(config.*member); }),
          set([name, member](Config& config, const OptionValue& value) {
            assign(name, value, config.*member);
          }),
          requirement(std::move(requirement)) {}

    std::string_view name;
    std::function<OptionValue(const Config&)> get;
    std::function<void(Config&, const OptionValue&)> set;
    Requirement requirement;
  };

  OptionTable(std::initializer_list<Option> options) : options_(options) {}

  std::vector<std::string_view> names() const {
    std::vector<std::string_view> names;
    names.reserve(options_.size());
    for (const Option& option : options_) names.push_back(option.name);
    return names;
  }

  /// Throws c10::TypeError, with the nearest name, for an unknown option.
  const Option& find(std::string_view name) const {
    for (const Option& option : options_) {
      if (option.name == name) return option;
    }
    TORCH_CHECK_TYPE(false, "unknown option '", name, "'; did you mean '", nearest(name, names()),
                     "'?");
  }

  /// Leaves `config` unchanged if the value is refused.
  void set(Config& config, std::string_view name, const OptionValue& value) const {
    const Option& option = find(name);
    Config changed = config;
    option.set(changed, value);
    option.requirement.check(name, option.get(changed));
    config = std::move(changed);
  }

  void validate(const Config& config) const {
    for (const Option& option : options_) option.requirement.check(option.name, option.get(config));
  }

 private:
  std::vector<Option> options_;
};

}  // namespace stoker
