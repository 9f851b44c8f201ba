#pragma once

// What torchrun or srun has told this process of its place in a job.

#include <cstdint>
#include <optional>
#include <string>

namespace stoker {

/// The environment variable's value. Throws c10::ValueError unless it is a whole number or empty.
std::optional<int64_t> number_in(const char* variable);

/// One of several tasks that `srun` has started.
struct SlurmTask {
  int64_t rank = 0;
  int64_t ranks = 1;
  std::optional<int64_t> local_rank;
  int64_t local_ranks = 1;
  std::optional<std::string> first_host;
  std::optional<int64_t> port;  ///< The same for all tasks, and another for a neighbouring step.
};

/// Nothing in a batch script or an interactive shell, whatever their allocation has.
std::optional<SlurmTask> task_from_environment();

/// How many processes it has started on this machine. At least 1.
int64_t launched_on_machine();

}  // namespace stoker
