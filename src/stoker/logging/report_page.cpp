#include <c10/util/Exception.h>

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <sstream>
#include <unordered_map>

#include "stoker/io/file.h"
#include "stoker/logging.h"
#include "stoker/logging/chart.h"
#include "stoker/logging/json_lines.h"

namespace stoker {
namespace {

using logging::Curve;
using logging::escape_html;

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

class Panels {
 public:
  void add(const Record& record) {
    for (const auto& [name, value] : record.values) {
      const auto [index, is_new] = indices_.try_emplace(title_for(name), all.size());
      if (is_new) all.push_back({index->first});
      std::vector<Curve>& curves = all[index->second].curves;
      auto curve = std::ranges::find(curves, name, &Curve::name);
      if (curve == curves.end()) curve = curves.insert(curve, {name});
      curve->points.push_back({static_cast<double>(record.step), value});
    }
  }

  std::vector<Panel> all;

 private:
  std::unordered_map<std::string, size_t> indices_;
};

void write_row(std::ostream& html, const Curve& curve, size_t index) {
  double least = NAN;
  double most = NAN;
  int64_t not_finite = 0;
  for (const Curve::Point& point : curve.points) {
    least = std::fmin(least, point.value);
    most = std::fmax(most, point.value);
    not_finite += std::isfinite(point.value) ? 0 : 1;
  }
  html << "<tr><td><span class='c" << index << "'>&#9679;</span> " << escape_html(curve.name);
  if (not_finite > 0) html << " (" << not_finite << " not finite)";
  html << "<td>" << curve.points.back().value << "<td>" << least << "<td>" << most;
}

void write_panel(std::ostream& html, const Panel& panel) {
  html << "<section><h2>" << escape_html(panel.title) << "</h2>" << logging::chart_of(panel.curves)
       << "<table><tr><th><th>last<th>least<th>most";
  for (size_t i = 0; i < panel.curves.size(); ++i) write_row(html, panel.curves[i], i);
  html << "</table></section>\n";
}

}  // namespace

Path write_report(const Path& run_dir, const std::optional<Path>& page) {
  const Path log = run_dir / logging::kLogName;
  Panels panels;
  Record last;
  const int64_t unreadable = logging::read_records(log, [&](const Record& record) {
    panels.add(record);
    last = record;
  });
  TORCH_CHECK_VALUE(!panels.all.empty(), io::quoted(log),
                    unreadable > 0 ? " has no line that is a record; it must be JSON Lines in UTF-8"
                                   : " is empty; the run has logged nothing yet");

  const std::string name = escape_html(canonical(run_dir).filename().string());
  std::ostringstream html;
  html << std::setprecision(5) << kHead << "<title>" << name << "</title><h1>" << name << "</h1><p>"
       << "Up to update " << last.step << ", in epoch " << last.epoch << ". Curves are by update.";
  if (unreadable > 0) html << " Unreadable lines of the log: " << unreadable << '.';
  html << "</p><main>\n";
  for (const Panel& panel : panels.all) write_panel(html, panel);
  html << "</main></html>\n";

  Path path = page.value_or(run_dir / "report.html");
  io::write_atomically(path, html.str());
  return path;
}

}  // namespace stoker
