#pragma once

#include "stoker/core/options.h"
#include "stoker/memory/offload/store.h"

namespace stoker {

/// Of RAMVRAM and RAMVRAMModel. With the CPU as the device, the two tiers are RAM and the disk.
struct OffloadOptions {
  c10::Device device = c10::kCUDA;
  /// Of the device's memory. By default 85 for RAMVRAM, and 80 for RAMVRAMModel.
  std::optional<double> max_vram_percent;
  bool pin_memory = true;
  OptionValue budget;  ///< In any form of `memory_budget`. It replaces the percentage.
  std::optional<Path> spill_dir;
  OptionValue ram_budget;  ///< What a GPU may put in RAM before it uses the disk.
};

namespace memory {

/// What the options come to.
struct Tiers {
  Tiers(const OffloadOptions& options, double default_percent);

  std::shared_ptr<OffloadStore> slow;
  int64_t limit_bytes;
  int64_t whole_bytes;  ///< The budget if there is one, or else the device's memory.
};

}  // namespace memory
}  // namespace stoker
