#include "stoker/core/options.h"

#include <c10/util/StringUtil.h>

#include <algorithm>
#include <cmath>
#include <optional>

#include "stoker/core/overloaded.h"
#include "stoker/core/text.h"

namespace stoker {
namespace {

template <class Field>
void assign_exactly(std::string_view name, const OptionValue& value, Field& field,
                    const char* kind) {
  const auto* given = std::get_if<Field>(&value);
  TORCH_CHECK_TYPE(given, name, " must be ", kind, ", but got ", to_text(value));
  field = *given;
}

std::optional<double> as_number(const OptionValue& value) {
  if (const auto* whole = std::get_if<int64_t>(&value)) return static_cast<double>(*whole);
  if (const auto* real = std::get_if<double>(&value)) return *real;
  return std::nullopt;
}

template <class Values>
std::string listed(const Values& values) {
  std::string text;
  for (const auto& value : values) text += (text.empty() ? "" : ", ") + to_text(value_of(value));
  return text;
}

template <class Test>
Requirement in_range(const std::string& range, Test test) {
  return {"finite and " + range, [test](const OptionValue& value) {
            const auto fits = [&](std::optional<double> number) {
              return !number || (std::isfinite(*number) && test(*number));
            };
            const auto* numbers = std::get_if<Numbers>(&value);
            return numbers ? std::ranges::all_of(*numbers, fits) : fits(as_number(value));
          }};
}

}  // namespace

std::string to_text(const OptionValue& value) {
  return std::visit(
      Overloaded{
          [](std::monostate) -> std::string { return "None"; },
          [](bool flag) -> std::string { return flag ? "True" : "False"; },
          [](int64_t whole) { return std::to_string(whole); },
          [](double real) {
            const std::string text = c10::str(real);
            return text.find_first_not_of("-0123456789") == std::string::npos ? text + ".0" : text;
          },
          [](const std::string& text) { return "'" + text + "'"; },
          [](const std::vector<std::string>& texts) { return "[" + listed(texts) + "]"; },
          [](const Numbers& numbers) { return "(" + listed(numbers) + ")"; },
      },
      value);
}

void assign(std::string_view name, const OptionValue& value, bool& field) {
  assign_exactly(name, value, field, "True or False");
}

void assign(std::string_view name, const OptionValue& value, int64_t& field) {
  // As in 1e4, or a tenth of a total.
  const auto* real = std::get_if<double>(&value);
  const bool is_whole = real && std::abs(*real) < 0x1p53 && *real == std::trunc(*real);
  assign_exactly(name, is_whole ? OptionValue(static_cast<int64_t>(*real)) : value, field,
                 "an integer");
}

void assign(std::string_view name, const OptionValue& value, double& field) {
  const std::optional<double> number = as_number(value);
  assign_exactly(name, number ? OptionValue(*number) : value, field, "a number");
}

void assign(std::string_view name, const OptionValue& value, std::string& field) {
  assign_exactly(name, value, field, "text");
}

void assign(std::string_view /*name*/, const OptionValue& value, OptionValue& field) {
  field = value;
}

void refuse_option(std::string_view name, std::span<const std::string_view> known) {
  C10_THROW_ERROR(TypeError,
                  c10::str("unknown option '", name, "'; did you mean '", nearest(name, known),
                           "'? The options are ", c10::Join(", ", known)));
}

void Requirement::check(std::string_view name, const OptionValue& value) const {
  TORCH_CHECK_VALUE(!holds || holds(value), name, " must be ", wording, ", but got ",
                    to_text(value));
}

Requirement at_least(int64_t least) {
  return in_range(c10::str(least, " or more"), [=](double number) { return number >= least; });
}

Requirement at_most(int64_t most) {
  return in_range(c10::str(most, " or less"), [=](double number) { return number <= most; });
}

Requirement above(int64_t bound) {
  return in_range(c10::str("more than ", bound), [=](double number) { return number > bound; });
}

Requirement between(int64_t least, int64_t most) {
  return in_range(c10::str("from ", least, " to ", most),
                  [=](double number) { return number >= least && number <= most; });
}

Requirement below_one() {
  return in_range("from 0 to less than 1", [](double number) { return number >= 0 && number < 1; });
}

Requirement one_of(std::vector<OptionValue> choices) {
  std::string wording = "one of " + listed(choices);
  return {std::move(wording), [choices = std::move(choices)](const OptionValue& value) {
            return std::ranges::find(choices, value) != choices.end();
          }};
}

}  // namespace stoker
