#include <c10/util/Exception.h>

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <sstream>
#include <unordered_map>

#include "stoker/io/file.h"
#include "stoker/logging.h"
#include "stoker/logging/json_lines.h"

namespace stoker {
namespace {

struct Point {
  double step;
  double value;  ///< One that is not finite breaks the line.
};

struct Curve {
  std::string name;
  std::vector<Point> points;
};

constexpr double kWidth = 560;
constexpr double kHeight = 280;
constexpr double kLeft = 62;
constexpr double kRight = kWidth - 22;
constexpr double kTop = 12;
constexpr double kBottom = kHeight - 28;
constexpr size_t kMostDots = 60;
constexpr double kLargestShown = 1e150;

/// Text that stays text inside an element or a quoted attribute.
std::string escape_html(std::string_view text) {
  std::string escaped;
  for (const char letter : text) {
    const bool is_special = std::string_view("&<>\"'").find(letter) != std::string_view::npos;
    escaped += is_special ? "&#" + std::to_string(letter) + ";" : std::string(1, letter);
  }
  return escaped;
}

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

/// An inline SVG of the curves on shared axes, of about the same size however many points they
/// have. Curve i has the CSS class "c<i>"; the others are "grid" and "tick".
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

constexpr const char* kHead = R"(<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; --page: #f6f6f4; --card: #fff; --ink: #1c1c1a; --dim: #666; --line: #e4e4e0 }
@media (prefers-color-scheme: dark) {
  :root { --page: #141413; --card: #1f1f1e; --ink: #eee; --dim: #a3a3a0; --line: #353533 }
}
body { margin: 0 auto; padding: 24px; max-width: 1240px; background: var(--page); color: var(--ink);
  font: 15px/1.4 system-ui, sans-serif; overflow-wrap: anywhere }
h1 { margin: 0; font-size: 22px } h2 { margin: 0 0 8px; font-size: 16px } p { color: var(--dim) }
main { display: grid; gap: 16px; grid-template-columns: repeat(auto-fill, minmax(min(440px, 100%), 1fr)) }
section { padding: 16px; border: 1px solid var(--line); border-radius: 8px; background: var(--card) }
table { width: 100%; font-size: 13px; font-variant-numeric: tabular-nums; text-align: right }
th { color: var(--dim); font-weight: normal } td:first-child { text-align: left }
.c0 { color: #2a78d6 } .c1 { color: #e0662c } .c2 { color: #159a6c }
g path { fill: none; stroke: currentColor; stroke-width: 1.8; stroke-linejoin: round; stroke-linecap: round }
circle { fill: currentColor } .grid { stroke: var(--line) } .tick { fill: var(--dim); font-size: 12px }
</style>
)";

struct Panel {
  std::string title;
  std::vector<Curve> curves;
};

/// "loss", "train_loss" and "val_loss" share a panel.
std::string title_for(const std::string& name) {
  for (const std::string_view prefix : {"train_", "val_"}) {
    if (name.starts_with(prefix)) return name.substr(prefix.size());
  }
  return name;
}

void write_row(std::ostream& html, const Curve& curve, size_t index) {
  double least = NAN;
  double most = NAN;
  int64_t not_finite = 0;
  for (const Point& point : curve.points) {
    least = std::fmin(least, point.value);
    most = std::fmax(most, point.value);
    not_finite += std::isfinite(point.value) ? 0 : 1;
  }
  html << "<tr><td><span class='c" << index << "'>&#9679;</span> " << escape_html(curve.name);
  if (not_finite > 0) html << " (" << not_finite << " not finite)";
  html << "<td>" << curve.points.back().value << "<td>" << least << "<td>" << most;
}

void write_panel(std::ostream& html, const Panel& panel) {
  html << "<section><h2>" << escape_html(panel.title) << "</h2>" << chart_of(panel.curves)
       << "<table><tr><th><th>last<th>least<th>most";
  for (size_t i = 0; i < panel.curves.size(); ++i) write_row(html, panel.curves[i], i);
  html << "</table></section>\n";
}

}  // namespace

Path write_report(const Path& run_dir, const std::optional<Path>& page) {
  const Path log = run_dir / logging::kLogName;
  std::vector<Panel> panels;
  std::unordered_map<std::string, size_t> indices;
  Record last;
  const int64_t unreadable = logging::read_records(log, [&](const Record& record) {
    for (const auto& [metric, value] : record.values) {
      const auto [index, is_new] = indices.try_emplace(title_for(metric), panels.size());
      if (is_new) panels.push_back({index->first});
      std::vector<Curve>& curves = panels[index->second].curves;
      auto curve = std::ranges::find(curves, metric, &Curve::name);
      if (curve == curves.end()) curve = curves.insert(curve, {metric});
      curve->points.push_back({static_cast<double>(record.step), value});
    }
    last = record;
  });
  TORCH_CHECK_VALUE(!panels.empty(), io::quoted(log),
                    unreadable > 0 ? " has no line that is a record; it must be JSON Lines in UTF-8"
                                   : " is empty; the run has logged nothing yet");

  const std::string name = escape_html(canonical(run_dir).filename().string());
  std::ostringstream html;
  html << std::setprecision(5) << kHead << "<title>" << name << "</title><h1>" << name << "</h1><p>"
       << "Up to update " << last.step << ", in epoch " << last.epoch << ". Curves are by update.";
  if (unreadable > 0) html << " Unreadable lines of the log: " << unreadable << '.';
  html << "</p><main>\n";
  for (const Panel& panel : panels) write_panel(html, panel);
  html << "</main></html>\n";

  Path path = page.value_or(run_dir / "report.html");
  io::write_atomically(path, html.str());
  return path;
}

}  // namespace stoker
