#pragma once

// What the process is allowed of the machine, in a container too.

#include <cstdint>
#include <filesystem>
#include <optional>

namespace stoker {

struct Limits {
  /// Reads /proc and the cgroups of either version, under `root`.
  static Limits read(const std::filesystem::path& root = "/");

  int64_t ram_bytes = 0;
  std::optional<int64_t> container_bytes;  ///< The tightest limit, if one is below the RAM.
  int64_t available_bytes = 0;             ///< What can still be had, within every limit.
  std::optional<int64_t> core_quota;       ///< Rounded up.
};

/// The cores that the process may run on, within any quota. At least 1.
int64_t usable_cores();

}  // namespace stoker
