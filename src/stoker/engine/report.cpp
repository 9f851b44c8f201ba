#include "stoker/engine/report.h"

#include <algorithm>
#include <iomanip>
#include <sstream>

namespace stoker {

std::string Report::text() const {
  size_t width = 0;
  for (const Feature& feature : features) width = std::max(width, feature.name.size());
  for (const dispatch::OpUse& use : ops) width = std::max(width, use.op.size());
  std::ostringstream text;
  const auto row = [&](const std::string& name) -> std::ostream& {
    return text << "\n  " << std::left << std::setw(static_cast<int>(width) + 2) << name;
  };

  text << "Stoker";
  for (const Feature& feature : features) row(feature.name) << feature.state;
  text << timing.text();
  if (!ops.empty()) text << "\nCalls of routed ops";
  for (const dispatch::OpUse& use : ops) {
    row(use.op) << use.taken << " by Stoker";
    if (use.declined > 0) text << ", " << use.declined << " by torch (" << use.reason << ")";
  }
  return text.str();
}

std::string Report::summary() const {
  constexpr size_t kShown = 4;
  std::string line = "Stoker:";
  for (size_t i = 0; i < std::min(kShown, features.size()); ++i) {
    line += (i == 0 ? " " : "; ") + features[i].name + " " + features[i].state;
  }
  return line;
}

std::ostream& operator<<(std::ostream& stream, const Report& report) {
  return stream << report.text();
}

}  // namespace stoker
