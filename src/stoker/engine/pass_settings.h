#pragma once

// What a forward pass is run in, by a step and by the planner alike.

#include "stoker/dispatch/gpu_settings.h"
#include "stoker/dispatch/scope.h"
#include "stoker/engine/config.h"
#include "stoker/engine/loss.h"
#include "stoker/precision.h"

namespace stoker::engine {

dispatch::ScopeSettings scope_settings_for(const AcceleratorConfig& config,
                                           const Precision& precision, at::Device device);

dispatch::GpuSettings gpu_settings_for(const AcceleratorConfig& config);

/// Whether a GPU that can would round this model's fp32 arithmetic.
bool rounds_to_tf32(const AcceleratorConfig& config, const Model& model);

/// Changes nothing on the CPU.
dispatch::AppliedGpuSettings apply_gpu_settings(const AcceleratorConfig& config, at::Device device);

/// The batch on the device, in the inputs' precision.
Tree prepared(const Tree& batch, at::Device device, const Precision& precision);

/// Calls `forward`, and reads its result. The loss has its graph, and the output is detached.
Outcome outcome_of(const Forward& forward, const Tree& batch, const Precision& precision);

}  // namespace stoker::engine
