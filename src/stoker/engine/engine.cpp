#include "stoker/engine/engine.h"

#include <c10/core/GradMode.h>

#include "stoker/data/host_to_device.h"
#include "stoker/engine/assembly.h"

namespace stoker::engine {

using profile::Phase;

Engine::Engine(Context given)
    : context(std::move(given)),
      tracker(context.model, loss_scale_for(context)),
      strategy(make_strategy(context)),
      cursor(make_cursor(context, *strategy)),
      executor(make_executor(context, *strategy)),
      accumulator(context, *strategy, tracker),
      updater(context, *strategy, tracker, *executor, accumulator,
              [this] { return describe(*this).summary(); }),
      checkpointer(context, *strategy, tracker, *executor, accumulator, cursor),
      epochs(context, *strategy, accumulator, updater, checkpointer, cursor) {}

at::Tensor Engine::step(const Tree& batch, const Forward& forward) try {
  const GradAccumulator::MicroBatch micro_batch(accumulator);
  last_output = {};
  const auto on_gpu = context.on_gpu();

  std::optional<profile::Lap> lap(std::in_place, *context.stopwatch, Phase::move_batch);
  const data::HostToDeviceCopy copy(batch, context.device);
  const Tree inputs = context.prepare(copy.batch());

  lap.emplace(*context.stopwatch, Phase::forward);
  Outcome outcome = executor->run(inputs, forward, accumulator);
  lap.reset();
  last_output = std::move(outcome.output);
  at::Tensor loss = widened(outcome.loss.mean.detach()).squeeze();

  accumulator.commit_step(inputs, last_output, outcome.loss.count);
  updater.update_if_full();
  return loss;
} catch (...) {
  accumulator.discard();
  throw;
}

void Engine::backward(const Loss& loss, bool retain_graph) try {
  loss.validate();
  const Window::InPlace in_place(accumulator.window());
  accumulator.check_before_backward();
  const auto on_gpu = context.on_gpu();
  executor->backward([&] { accumulator.backward(loss, retain_graph); });
  accumulator.commit_backward(loss.count);
} catch (...) {
  accumulator.discard();
  throw;
}

void Engine::update() try {
  accumulator.adopt_others_gradients();
  updater.update_if_full();
} catch (...) {
  accumulator.discard();
  throw;
}

Scope::Scope(Engine& engine)
    : lap_(engine.context.time(c10::GradMode::is_enabled() ? Phase::forward : Phase::evaluate)),
      on_gpu_(engine.context.on_gpu()),
      tuned_(engine.context.scope),
      within_budget_(engine.executor->enter_scope()),
      on_mesh_(engine.strategy->enter_forward()) {
  GradAccumulator& accumulator = engine.accumulator;
  if (c10::GradMode::is_enabled() && !accumulator.is_open()) accumulator.buffers().take();
}

}  // namespace stoker::engine
