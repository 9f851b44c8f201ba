#pragma once

// Option tables, by which a config struct is set and validated by name.

#include <c10/util/Exception.h>

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace stoker {

/// A tuple such as Adam's betas. An entry may be None.
using Numbers = std::vector<std::optional<double>>;

/// An option's value: None (the first alternative), a bool, a number, text or a list.
using OptionValue = std::variant<std::monostate, bool, int64_t, double, std::string,
                                 std::vector<std::string>, Numbers>;

/// Options by name, in the order given.
using OptionValues = std::vector<std::pair<std::string, OptionValue>>;

/// The value as a user would type it.
std::string to_text(const OptionValue& value);

/// @cond internal
/// Converts `value` to a field's type, or throws c10::TypeError naming the option.
void assign(std::string_view name, const OptionValue& value, bool& field);
void assign(std::string_view name, const OptionValue& value, int64_t& field);
void assign(std::string_view name, const OptionValue& value, double& field);
void assign(std::string_view name, const OptionValue& value, std::string& field);
void assign(std::string_view name, const OptionValue& value, OptionValue& field);

template <class Field>
void assign(std::string_view name, const OptionValue& value, std::optional<Field>& field) {
  if (std::holds_alternative<std::monostate>(value)) return field.reset();
  assign(name, value, field.emplace());
}

template <class Field, size_t Size>
void assign(std::string_view name, const OptionValue& value, std::array<Field, Size>& field) {
  const auto* numbers = std::get_if<Numbers>(&value);
  TORCH_CHECK_TYPE(numbers && numbers->size() == Size, name, " must be ", Size,
                   " numbers, but got ", to_text(value));
  for (size_t i = 0; i < Size; ++i) {
    const std::optional<double>& number = (*numbers)[i];
    assign(name, number ? OptionValue(*number) : OptionValue(), field[i]);
  }
}

/// The reverse of `assign`.
inline OptionValue value_of(OptionValue field) { return field; }

template <class Field>
OptionValue value_of(const std::optional<Field>& field) {
  return field ? OptionValue(*field) : OptionValue();
}

template <class Field, size_t Size>
OptionValue value_of(const std::array<Field, Size>& field) {
  return Numbers(field.begin(), field.end());
}
/// @endcond

/// What a value must satisfy, and the words that say so after "must be".
struct Requirement {
  std::string wording;                            ///< Such as "1 or more".
  std::function<bool(const OptionValue&)> holds;  ///< Whether a value satisfies it.

  /// Throws c10::ValueError unless the requirement holds.
  void check(std::string_view name, const OptionValue& value) const;
};

/// A finite number that is `least` or more. Like the other ranges, it passes None, and applies to
/// each entry of a tuple.
Requirement at_least(int64_t least);

/// A finite number that is `most` or less.
Requirement at_most(int64_t most);

/// A finite number that is greater than `bound`.
Requirement above(int64_t bound);

/// A number from `least` to `most`.
Requirement between(int64_t least, int64_t most);

/// A number that is 0 or more, and less than 1.
Requirement below_one();

/// One of these values.
Requirement one_of(std::vector<OptionValue> choices);

/// @cond internal
/// Throws c10::TypeError for an unknown option, with the nearest and all `known` ones.
[[noreturn]] void refuse_option(std::string_view name, std::span<const std::string_view> known);
/// @endcond

/// The options of a config struct, by name. The struct gives their types and defaults, so that each
/// option is declared once for every language. A struct whose static `options()` returns its table
/// works with ArgumentParser and `config_from_json`.
template <class Config>
class OptionTable {
 public:
  /// One option of the table.
  struct Option {
    /// Names a field of the struct, and says what its value must satisfy.
    template <class Field>
    Option(std::string_view name, Field Config::* member, Requirement requirement = {})
        : name(name),
          get([member](const Config& config) { return value_of(config.*member); }),
          set([name, member](Config& config, const OptionValue& value) {
            assign(name, value, config.*member);
          }),
          requirement(std::move(requirement)) {}

    /// @cond internal
    std::string_view name;
    std::function<OptionValue(const Config&)> get;
    std::function<void(Config&, const OptionValue&)> set;
    Requirement requirement;
    /// @endcond
  };

  /// Takes entries such as `{"batch_size", &Run::batch_size, at_least(1)}`.
  OptionTable(std::initializer_list<Option> options) : options_(options) {}

  /// The options' names, in order.
  std::vector<std::string_view> names() const {
    std::vector<std::string_view> names;
    names.reserve(options_.size());
    for (const Option& option : options_) names.push_back(option.name);
    return names;
  }

  /// The option of this name. Throws c10::TypeError, with the nearest name, for an unknown one.
  const Option& find(std::string_view name) const {
    for (const Option& option : options_) {
      if (option.name == name) return option;
    }
    refuse_option(name, names());
  }

  /// `config` with `values` set, and then validated as a whole.
  Config with(Config config, const OptionValues& values) const {
    for (const auto& [name, value] : values) find(name).set(config, value);
    validate(config);
    return config;
  }

  /// Each option's value in `config`.
  OptionValues values_of(const Config& config) const {
    OptionValues values;
    for (const Option& option : options_) values.emplace_back(option.name, option.get(config));
    return values;
  }

  /// Checks each option, and then calls the struct's `check_together`, if it has one.
  void validate(const Config& config) const {
    for (const Option& option : options_) option.requirement.check(option.name, option.get(config));
    if constexpr (requires { config.check_together(); }) config.check_together();
  }

  /// @cond internal
  auto begin() const { return options_.begin(); }
  auto end() const { return options_.end(); }
  /// @endcond

 private:
  std::vector<Option> options_;
};

}  // namespace stoker
