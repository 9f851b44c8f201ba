#pragma once

#include <ostream>
#include <string>
#include <vector>

#include "stoker/dispatch/routes.h"
#include "stoker/profile/timing.h"

namespace stoker {

/// What is on, what fell back and why, where the time went, and what work was skipped.
struct Report {
  struct Feature {
    std::string name;
    std::string state;
  };

  std::vector<Feature> features;
  std::vector<dispatch::OpUse> ops;
  profile::Timing timing;

  /// A line for each feature, phase and op.
  std::string text() const;

  /// One line: the first few features.
  std::string summary() const;
};

std::ostream& operator<<(std::ostream& stream, const Report& report);

}  // namespace stoker
