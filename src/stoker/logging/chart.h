#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace stoker::logging {

struct Curve {
  struct Point {
    double step;
    double value;  ///< One that is not finite breaks the line.
  };

  std::string name;
  std::vector<Point> points;
};

/// Text that stays text inside an element or a quoted attribute.
std::string escape_html(std::string_view text);

/// An inline SVG of the curves on shared axes, of about the same size however many points they
/// have. Curve i has the CSS class "c<i>"; the others are "grid" and "tick".
std::string chart_of(const std::vector<Curve>& curves);

}  // namespace stoker::logging
