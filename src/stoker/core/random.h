#pragma once

#include <ATen/core/Generator.h>

#include "stoker/core/host.h"
#include "stoker/core/state.h"

namespace stoker {

/// The global generators that a run draws from: torch's for the CPU and for `device`, and the
/// host's. Loading passes over any that the state lacks, as one from another device or language
/// does.
Stateful global_generators(at::Device device, const std::shared_ptr<Host>& host);

/// Runs `work`, and then puts `object` back as it was, even if that throws.
void run_and_restore(const Stateful& object, c10::function_ref<void()> work);

/// A seed that differs for each `seed` and `index`, even neighbouring ones.
uint64_t derive_seed(uint64_t seed, uint64_t index);

}  // namespace stoker
