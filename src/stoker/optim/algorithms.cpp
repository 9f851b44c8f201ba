#include "stoker/optim/algorithms.h"

#include "stoker/core/text.h"

namespace stoker::optim {

const std::vector<Algorithm>& all_algorithms() {
  static const auto all = []<size_t... Index>(std::index_sequence<Index...>) {
    return std::vector{Algorithm(std::in_place_index<Index>)...};
  }(std::make_index_sequence<std::variant_size_v<Algorithm>>());
  return all;
}

std::string_view name_of(const Algorithm& algorithm) {
  return std::visit([](const auto& rule) { return rule.kName; }, algorithm);
}

const Algorithm& algorithm_named(std::string_view name) {
  std::vector<std::string_view> names;
  for (const Algorithm& algorithm : all_algorithms()) {
    if (names.emplace_back(name_of(algorithm)) == name) return algorithm;
  }
  refuse_name("optimizer", name, names);
}

OptionValues options_of(const Algorithm& algorithm) {
  return std::visit([](const auto& rule) { return rule.options().values_of(rule); }, algorithm);
}

Algorithm with_options(const Algorithm& algorithm, const OptionValues& values) {
  return std::visit(
      [&]<class Rule>(const Rule& rule) -> Algorithm {
        return Rule{rule.options().with(rule, values)};
      },
      algorithm);
}

void validate(const Algorithm& algorithm) {
  std::visit([](const auto& rule) { rule.options().validate(rule); }, algorithm);
}

}  // namespace stoker::optim
