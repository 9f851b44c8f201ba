#pragma once

// Keeps a run from resuming under a script that now has another base: the frozen weights that it
// trains over. The checkpoint's would take their place, and the script would get another job's
// result.

#include "stoker/engine/engine.h"

namespace stoker::trainer {

/// The digests of the frozen weights as they now are, and how far chance may have had a part in
/// them.
State base_of(engine::Engine& engine);

/// Throws c10::ValueError if the "base" of the `given` settings is surely not the one with which
/// the run of the checkpoint `parts` began. Else returns how many weights differ, as they do when a
/// script initialises them at random.
int64_t check_base(engine::Engine& engine, const State& given, const State& parts,
                   const Path& run_dir);

}  // namespace stoker::trainer
