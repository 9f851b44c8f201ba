#include <algorithm>

#include "stoker/logging.h"

namespace stoker {

const double* find_metric(const Metrics& metrics, std::string_view name) {
  const auto found = std::ranges::find(metrics, name, &Metrics::value_type::first);
  return found == metrics.end() ? nullptr : &found->second;
}

void merge_metrics(Metrics& metrics, const Metrics& more) {
  for (const auto& metric : more) {
    const auto found = std::ranges::find(metrics, metric.first, &Metrics::value_type::first);
    found == metrics.end() ? metrics.push_back(metric) : void(*found = metric);
  }
}

}  // namespace stoker
