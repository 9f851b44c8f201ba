#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace stoker::distributed {

/// The environment variable's value. Throws c10::ValueError unless it is a whole number or empty.
std::optional<int64_t> number_in(const char* variable);

/// One of several tasks that `srun` has started.
struct SlurmTask {
  /// Nothing in a batch script or an interactive shell, whatever their allocation has.
  static std::optional<SlurmTask> of_this_process();

  int64_t rank = 0;
  int64_t ranks = 1;
  std::optional<int64_t> local_rank;
  int64_t local_ranks = 1;
  std::optional<std::string> first_host;
  std::optional<int64_t> port;  ///< The same for all tasks, and another for a neighbouring step.
};

}  // namespace stoker::distributed
