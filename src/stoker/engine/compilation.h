#pragma once

#include "stoker/engine/config.h"
#include "stoker/precision.h"

namespace stoker::engine {

/// Whether the host is to run forward functions under torch.compile.
struct Compilation {
  /// `hosts_obstacle` is why the host cannot, if it cannot. Throws c10::ValueError, naming the
  /// clash, if `compile` is true and cannot be had.
  static Compilation choose(const AcceleratorConfig& config, const Precision& precision,
                            at::Device device, const std::optional<std::string>& hosts_obstacle);

  bool is_on = false;
  std::string state;  ///< For the report.
};

}  // namespace stoker::engine
