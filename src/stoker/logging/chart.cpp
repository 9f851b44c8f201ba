#include "stoker/logging/chart.h"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <sstream>

namespace stoker::logging {
namespace {

using Point = Curve::Point;

constexpr double kWidth = 560;
constexpr double kHeight = 280;
constexpr double kLeft = 62;
constexpr double kRight = kWidth - 22;
constexpr double kTop = 12;
constexpr double kBottom = kHeight - 28;
constexpr size_t kMostDots = 60;
constexpr double kLargestShown = 1e150;

bool is_shown(const Point& point) { return std::abs(point.value) <= kLargestShown; }

/// Maps values to pixels, with round numbers as its ticks.
class Axis {
 public:
  Axis(double least, double most, double from, double to, double least_gap) : from_(from), to_(to) {
    if (most - least <= std::max(std::abs(most) * 1e-9, 1e-150)) {
      const double margin = std::max(std::abs(most) > 1e-150 ? std::abs(most) / 10 : 1, least_gap);
      least -= margin;
      most += margin;
    }
    const double rough = (most - least) / 5;
    const double power = std::pow(10, std::floor(std::log10(rough)));
    gap_ = std::max(power * (rough > 5 * power ? 10 : rough > 2 * power ? 5 : 2), least_gap);
    first_ = std::floor(least / gap_);
    gaps_ = std::max(1, static_cast<int>(std::ceil(most / gap_) - first_));
  }

  double at(double value) const {
    return std::round(10 * (from_ + (value / gap_ - first_) / gaps_ * (to_ - from_))) / 10;
  }

  std::vector<double> ticks() const {
    std::vector<double> values(gaps_ + 1);
    for (int i = 0; i <= gaps_; ++i) values[i] = (first_ + i) * gap_;
    return values;
  }

 private:
  double from_;
  double to_;
  double gap_;
  double first_;
  int gaps_;
};

std::pair<double, double> range_of(const std::vector<Curve>& curves, double Point::* coordinate) {
  double least = INFINITY;
  double most = -INFINITY;
  for (const Curve& curve : curves) {
    for (const Point& point : curve.points) {
      if (coordinate == &Point::value && !is_shown(point)) continue;
      least = std::min(least, point.*coordinate);
      most = std::max(most, point.*coordinate);
    }
  }
  return least <= most ? std::pair(least, most) : std::pair(0.0, 1.0);
}

/// Of the points within one column of pixels, keeps the lowest and the highest, so that no spike is
/// lost.
std::vector<Point> thinned(const std::vector<Point>& points, const Axis& x) {
  std::vector<Point> kept;
  for (auto begin = points.begin(); begin != points.end();) {
    const auto end = std::find_if(begin, points.end(), [&](const Point& point) {
      return is_shown(point) != is_shown(*begin) ||
             std::floor(x.at(point.step)) != std::floor(x.at(begin->step));
    });
    const auto [low, high] = std::ranges::minmax_element(begin, end, {}, &Point::value);
    kept.push_back(*std::min(low, high));
    if (low != high) kept.push_back(*std::max(low, high));
    begin = end;
  }
  return kept;
}

void draw(std::ostream& svg, const Curve& curve, size_t index, const Axis& x, const Axis& y) {
  svg << "<g class='c" << index << "'><path d='";
  bool is_joined = false;
  for (const Point& point : thinned(curve.points, x)) {
    // "h0" makes a point that stands alone visible.
    if (is_shown(point)) {
      svg << (is_joined ? 'L' : 'M') << x.at(point.step) << ' ' << y.at(point.value)
          << (is_joined ? "" : "h0");
    }
    is_joined = is_shown(point);
  }
  svg << "'/>";
  for (const Point& point : curve.points) {
    if (curve.points.size() > kMostDots || !is_shown(point)) continue;
    svg << "<circle r='3' cx='" << x.at(point.step) << "' cy='" << y.at(point.value) << "'><title>"
        << escape_html(curve.name) << ' ' << point.value << " at update " << point.step
        << "</title></circle>";
  }
  svg << "</g>";
}

}  // namespace

std::string escape_html(std::string_view text) {
  std::string escaped;
  for (const char letter : text) {
    const bool is_special = std::string_view("&<>\"'").find(letter) != std::string_view::npos;
    escaped += is_special ? "&#" + std::to_string(letter) + ";" : std::string(1, letter);
  }
  return escaped;
}

std::string chart_of(const std::vector<Curve>& curves) {
  const auto [first_step, last_step] = range_of(curves, &Point::step);
  const auto [least, most] = range_of(curves, &Point::value);
  const Axis x(first_step, last_step, kLeft, kRight, /*least_gap=*/1);
  const Axis y(least, most, kBottom, kTop, /*least_gap=*/0);

  std::ostringstream svg;
  svg << std::setprecision(7) << "<svg role='img' viewBox='0 0 " << kWidth << ' ' << kHeight
      << "'>";
  for (const double tick : y.ticks()) {
    svg << "<path class='grid' d='M" << kLeft << ' ' << y.at(tick) << 'H' << kRight << "'/>"
        << "<text class='tick' text-anchor='end' x='" << kLeft - 8 << "' y='" << y.at(tick) + 4
        << "'>" << tick << "</text>";
  }
  for (const double tick : x.ticks()) {
    svg << "<text class='tick' text-anchor='middle' x='" << x.at(tick) << "' y='" << kBottom + 20
        << "'>" << tick << "</text>";
  }
  for (size_t i = 0; i < curves.size(); ++i) draw(svg, curves[i], i, x, y);
  svg << "</svg>";
  return svg.str();
}

}  // namespace stoker::logging
