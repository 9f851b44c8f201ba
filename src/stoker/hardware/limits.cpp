#include "stoker/hardware/limits.h"

#include <sched.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <string>
#include <thread>
#include <vector>

namespace stoker {
namespace {

using Path = std::filesystem::path;

/// The process's cgroup for `controller` and its ancestors, in either version. A limit on any of
/// them applies. Some may not exist, since a container sees its own group as the root.
std::vector<Path> cgroups_for(const std::string& controller) {
  std::vector<Path> groups;
  std::ifstream memberships("/proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(memberships, id, ':') &&
                                          std::getline(memberships, controllers, ':') &&
                                          std::getline(memberships, path);) {
    const bool is_v2 = controllers.empty();
    if (!is_v2 && ("," + controllers + ",").find("," + controller + ",") == std::string::npos)
      continue;
    groups.push_back(Path("/sys/fs/cgroup") / controllers);
    for (const Path& name : Path(path).relative_path()) groups.push_back(groups.back() / name);
  }
  return groups;
}

}  // namespace

int64_t usable_cores() {
  cpu_set_t allowed;
  int64_t cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                      ? CPU_COUNT(&allowed)
                      : std::thread::hardware_concurrency();
  for (const Path& group : cgroups_for("cpu")) {
    int64_t quota = 0;
    int64_t period = 0;
    if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
      std::ifstream(group / "cpu.cfs_quota_us") >> quota;
      std::ifstream(group / "cpu.cfs_period_us") >> period;
    }
    if (quota > 0 && period > 0) cores = std::min(cores, (quota + period - 1) / period);
  }
  return std::max<int64_t>(cores, 1);
}

}  // namespace stoker
