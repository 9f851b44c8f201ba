#include "stoker/hardware/launcher.h"

#include <c10/util/Exception.h>
#include <c10/util/env.h>

#include <algorithm>
#include <charconv>
#include <sstream>

namespace stoker {
namespace {

// Below the ports that Linux hands out by itself.
constexpr int64_t kFirstSlurmPort = 15'000;
constexpr int64_t kSlurmPorts = 15'000;

/// "r1-n07" of "r[1-2]-n[07-09,12],other".
std::string first_host_in(std::string_view hosts) {
  std::string host;
  while (!hosts.empty() && hosts.front() != ',') {
    if (hosts.front() == '[') {
      host += hosts.substr(1, hosts.find_first_of(",-]") - 1);
      hosts.remove_prefix(std::min(hosts.find(']'), hosts.size() - 1));
    } else {
      host += hosts.front();
    }
    hosts.remove_prefix(1);
  }
  return host;
}

/// "4(x2),3" is four tasks on each of two nodes, and three on the next.
int64_t tasks_on(int64_t node, const std::string& counts) {
  std::istringstream entries(counts);
  for (std::string entry; std::getline(entries, entry, ',');) {
    const char* const end = entry.data() + entry.size();
    int64_t tasks = 1;
    int64_t nodes = 1;
    const char* const rest = std::from_chars(entry.data(), end, tasks).ptr;
    if (std::string_view(rest, end).starts_with("(x")) std::from_chars(rest + 2, end, nodes);
    node -= nodes;
    if (node < 0) return tasks;
  }
  return 1;
}

}  // namespace

std::optional<int64_t> number_in(const char* variable) {
  const std::optional<std::string> text = c10::utils::get_env(variable);
  if (!text || text->empty()) return std::nullopt;
  int64_t number = -1;
  const char* const end = text->data() + text->size();
  TORCH_CHECK_VALUE(std::from_chars(text->data(), end, number).ptr == end && number >= 0, variable,
                    " must be a whole number, but is '", *text, "'");
  return number;
}

std::optional<SlurmTask> task_from_environment() {
  // sbatch sets SLURM_NTASKS and SLURM_PROCID too, but only srun makes a step.
  const int64_t ranks = number_in("SLURM_STEP_NUM_TASKS").value_or(1);
  if (ranks < 2 || c10::utils::has_env("SLURM_PTY_PORT")) return std::nullopt;
  const std::optional<int64_t> rank = number_in("SLURM_PROCID");
  if (!rank) return std::nullopt;
  SlurmTask task{*rank, ranks, number_in("SLURM_LOCALID"),
                 tasks_on(number_in("SLURM_NODEID").value_or(0),
                          c10::utils::get_env("SLURM_STEP_TASKS_PER_NODE").value_or(""))};
  if (const auto hosts = c10::utils::get_env("SLURM_STEP_NODELIST"))
    task.first_host = first_host_in(*hosts);
  if (const std::optional<int64_t> id = number_in("SLURM_JOB_ID")) {
    const int64_t step = number_in("SLURM_STEP_ID").value_or(0) % kSlurmPorts;
    task.port = kFirstSlurmPort + (*id % kSlurmPorts + 1009 * step) % kSlurmPorts;
  }
  return task;
}

int64_t launched_on_machine() {
  const std::optional<SlurmTask> task = task_from_environment();
  return std::max<int64_t>(number_in("LOCAL_WORLD_SIZE").value_or(task ? task->local_ranks : 1), 1);
}

}  // namespace stoker
