#include "stoker/hardware/limits.h"

#include <ATen/DeviceAccelerator.h>
#include <ATen/detail/MPSHooksInterface.h>
#include <sched.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <fstream>
#include <iomanip>
#include <iterator>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

#include "stoker/core/errors.h"
#include "stoker/hardware.h"
#include "stoker/hardware/device.h"

namespace stoker {
namespace {

bool lists(const std::string& commas, const std::string& word) {
  return ("," + commas + ",").find("," + word + ",") != std::string::npos;
}

/// Nothing if the file is absent, or says "max".
std::optional<int64_t> number_in(const Path& file) {
  int64_t number = 0;
  return std::ifstream(file) >> number ? std::optional(number) : std::nullopt;
}

/// From a file of lines such as "MemTotal: 123 kB".
int64_t entry_in(const Path& file, const std::string& key) {
  std::ifstream words(file);
  int64_t number = 0;
  for (std::string word; words >> word;) {
    if (word == key && words >> number) break;
  }
  return number;
}

/// The process's path in version 2's one hierarchy, or in that of version 1's `controller`.
std::optional<Path> own_group(const Path& root, const std::string& controller, bool is_v2) {
  std::ifstream lines(root / "proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(lines, id, ':') &&
                                          std::getline(lines, controllers, ':') &&
                                          std::getline(lines, path);) {
    if (is_v2 ? controllers.empty() : lists(controllers, controller)) return path;
  }
  return std::nullopt;
}

/// The folders of the process's groups and their ancestors, since a limit on any of them applies.
/// A hybrid host has both versions.
std::vector<Path> groups_for(const Path& root, const std::string& controller) {
  std::vector<Path> groups;
  std::ifstream mounts(root / "proc/self/mountinfo");
  for (std::string line; std::getline(mounts, line);) {
    // "id parent device top mount-point options ... - type source options"
    std::istringstream words(line);
    const std::vector<std::string> fields{std::istream_iterator<std::string>(words), {}};
    const auto dash = std::ranges::find(fields, "-");
    if (dash - fields.begin() < 5 || fields.end() - dash < 4) continue;
    const bool is_v2 = dash[1] == "cgroup2";
    if (!is_v2 && !(dash[1] == "cgroup" && lists(dash[3], controller))) continue;
    const std::optional<Path> own = own_group(root, controller, is_v2);
    if (!own) continue;
    // A container's mount begins at its own group, and not at the hierarchy's top.
    groups.push_back(root / Path(fields[4]).relative_path());
    for (const Path& name : own->lexically_relative(fields[3])) {
      if (name == "..") break;
      groups.push_back(groups.back() / name);
    }
  }
  return groups;
}

void apply_memory_limit(const Path& group, Limits& limits) {
  std::optional<int64_t> limit = number_in(group / "memory.max");
  const bool is_v2 = limit.has_value();
  if (!is_v2) limit = number_in(group / "memory.limit_in_bytes");
  if (!limit || *limit >= limits.ram_bytes) return;
  // The usage counts the page cache, whose inactive part is dropped before anything is killed.
  const int64_t used =
      number_in(group / (is_v2 ? "memory.current" : "memory.usage_in_bytes")).value_or(0) -
      entry_in(group / "memory.stat", is_v2 ? "inactive_file" : "total_inactive_file");
  limits.container_bytes = std::min(*limit, limits.container_bytes.value_or(*limit));
  limits.available_bytes =
      std::min(limits.available_bytes, *limit - std::clamp<int64_t>(used, 0, *limit));
}

void apply_core_quota(const Path& group, Limits& limits) {
  int64_t quota = 0;
  int64_t period = 0;
  if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
    quota = number_in(group / "cpu.cfs_quota_us").value_or(0);
    period = number_in(group / "cpu.cfs_period_us").value_or(0);
  }
  if (quota <= 0 || period <= 0) return;
  const int64_t cores = (quota + period - 1) / period;
  limits.core_quota = std::min(cores, limits.core_quota.value_or(cores));
}

std::string in_units(int64_t bytes) { return format_bytes(static_cast<double>(bytes)); }

}  // namespace

Limits Limits::read(const Path& root) {
  Limits limits{.ram_bytes = 1024 * entry_in(root / "proc/meminfo", "MemTotal:"),
                .available_bytes = 1024 * entry_in(root / "proc/meminfo", "MemAvailable:")};
  for (const Path& group : groups_for(root, "memory")) apply_memory_limit(group, limits);
  for (const Path& group : groups_for(root, "cpu")) apply_core_quota(group, limits);
  return limits;
}

int64_t usable_cores() {
  static const std::optional<int64_t> quota = Limits::read().core_quota;
  cpu_set_t allowed;
  const int64_t cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                            ? CPU_COUNT(&allowed)
                            : std::thread::hardware_concurrency();
  return std::max<int64_t>(std::min(cores, quota.value_or(cores)), 1);
}

DeviceMemory memory_of(c10::Device device) {
  device = choose_device(device);
  if (device.is_cpu()) {
    const Limits limits = Limits::read();
    return {device, limits.container_bytes.value_or(limits.ram_bytes), limits.available_bytes};
  }
  if (device.is_mps()) {
    const auto& hooks = at::detail::getMPSHooks();
    const auto total = static_cast<int64_t>(hooks.getRecommendedMaxMemory());
    return {device, total, total - static_cast<int64_t>(hooks.getDriverAllocatedMemory())};
  }
  start_device(device);
  const auto [free, total] = at::accelerator::getMemoryInfo(device.index());
  return {device, static_cast<int64_t>(total), static_cast<int64_t>(free)};
}

MemoryProfile detect_memory() {
  const Limits limits = Limits::read();
  MemoryProfile profile{limits.ram_bytes, limits.available_bytes, limits.container_bytes,
                        usable_cores()};
  if (const c10::Device best = choose_device(std::nullopt); !best.is_cpu())
    profile.device = memory_of(best);
  return profile;
}

std::string MemoryProfile::text() const {
  std::string text = c10::str("RAM: ", in_units(ram_bytes), ", of which ",
                              in_units(available_ram_bytes), " available\nContainer limit: ",
                              container_limit_bytes ? in_units(*container_limit_bytes) : "none",
                              "\nUsable cores: ", cores);
  if (!device) return text + "\nVRAM: none";
  return text + c10::str("\nVRAM of ", device->device, ": ", in_units(device->total_bytes),
                         ", of which ", in_units(device->free_bytes), " free");
}

std::string format_bytes(double bytes) {
  constexpr std::array kUnits{"B", "KiB", "MiB", "GiB", "TiB"};
  size_t unit = 0;
  for (; std::abs(bytes) >= 1024 && unit + 1 < kUnits.size(); ++unit) bytes /= 1024;
  std::ostringstream text;
  text << std::fixed << std::setprecision(unit == 0 ? 0 : 2) << bytes << ' ' << kUnits[unit];
  return text.str();
}

}  // namespace stoker
