#pragma once

#include <cstdint>

#include "stoker/hardware/device.h"

namespace stoker::data {

/// How an Accelerator wants its batches to be made. docs/data.md describes the rules.
struct Settings {
  static constexpr int64_t kMostAddedWorkers = 8;

  bool turbo = true;
  int64_t num_workers = 0;  ///< Or -1 to choose.
  int64_t prefetch_factor = 4;
  c10::Device device = c10::kCPU;
  /// Of each round of `ranks` batches, this process takes number `rank`.
  int64_t rank = 0;
  int64_t ranks = 1;
  int64_t processes = 1;  ///< On this machine, which share its cores.

  /// The workers for an indexable data set whose own loader asks for `asked`.
  int64_t workers(int64_t asked) const;

  bool pins() const { return turbo && has_copy_streams(device); }
};

}  // namespace stoker::data
