#pragma once

#include "stoker/engine/config.h"
#include "stoker/engine/loss.h"
#include "stoker/memory/train_state.h"
#include "stoker/profile/stopwatch.h"

namespace stoker::engine {

/// What is trained, and how: all that an engine's parts share and only read.
struct Context {
  /// Chooses the device and the precision. Throws, with nothing changed, if the arguments do not
  /// fit together.
  Context(ModelRef model, OptimizerRef optimizer, AcceleratorConfig config,
          Attachments attachments);

  Host& host() const { return *attachments.host; }
  memory::TrainState train_state() const;

  /// The global random generators that a run draws from.
  Stateful generators() const;

  /// The batch on the device, in the inputs' precision.
  Tree prepare(const Tree& batch) const { return prepared(batch, device, precision); }

  /// In at least fp32, unless a policy names the output's type.
  at::Tensor as_output(const at::Tensor& tensor) const;

  dispatch::AppliedGpuSettings on_gpu() const { return apply_gpu_settings(config, device); }
  profile::Lap time(profile::Phase phase) const { return {*stopwatch, phase}; }

  /// An optimizer or an average may hold more than the model's parameters, such as a loss's
  /// temperature, or fewer. Throws if it holds none of them, since it was built for something else.
  void check_belongs(const std::vector<at::Tensor>& held, const char* holder) const;

  ModelRef model;
  OptimizerRef optimizer;
  AcceleratorConfig config;
  Attachments attachments;
  at::Device device;
  Precision precision;
  Compilation compilation;
  std::shared_ptr<const dispatch::ScopeSettings> scope;
  std::shared_ptr<profile::Stopwatch> stopwatch;

 private:
  void choose_and_check();
};

}  // namespace stoker::engine
