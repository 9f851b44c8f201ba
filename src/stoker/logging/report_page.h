#pragma once

#include <optional>

#include "stoker/io/file.h"

namespace stoker {

/// Writes one self-contained HTML page of a run's curves, by default as "report.html" in its
/// directory. Returns the page's path. The run may still be going.
Path write_report(const Path& run_dir, const std::optional<Path>& page = std::nullopt);

}  // namespace stoker
