#pragma once

#include <ostream>
#include <string>
#include <vector>

#include "stoker/runtime/routes.h"

namespace stoker {

/// What is on, what fell back and why, and which ops took Stoker's kernels.
struct Report {
  struct Feature {
    std::string name;
    std::string state;
  };

  std::vector<Feature> features;
  std::vector<runtime::OpUse> ops;

  /// A line for each feature and each op.
  std::string text() const;

  /// One line: the first few features.
  std::string summary() const;
};

std::ostream& operator<<(std::ostream& stream, const Report& report);

}  // namespace stoker
