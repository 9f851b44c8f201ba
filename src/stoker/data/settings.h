#pragma once

#include <cstdint>

#include "stoker/hardware/device.h"

namespace stoker::data {

/// How an Accelerator wants its batches to be made. docs/data.md describes the rules.
struct Settings {
  static constexpr int64_t kMostAddedWorkers = 8;
  static constexpr int64_t kOwnWorkers = -1;
  static constexpr int64_t kAutoWorkers = -2;

  bool turbo = true;
  int64_t num_workers = kOwnWorkers;
  int64_t prefetch_factor = 4;
  c10::Device device = c10::kCPU;
  /// Of each round of `ranks` batches, this process takes number `rank`.
  int64_t rank = 0;
  int64_t ranks = 1;
  int64_t processes = 1;  ///< On this machine, which share its cores.
  /// Other ranks, which draw other random numbers in training, must read the same.
  bool is_read_alike = false;
  /// A pass's start is read only to be compared, and then again by the same workers.
  bool is_probe = false;

  /// The workers for an indexable data set whose own loader asks for `asked`.
  int64_t workers(int64_t asked) const;

  int64_t cores() const;  ///< This process's share.

  bool pins() const { return turbo && has_copy_streams(device); }
};

}  // namespace stoker::data
