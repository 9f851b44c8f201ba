#include "stoker/engine/grad_accumulator.h"

#include <ATen/ops/full_like.h>

#include "stoker/core/span.h"
#include "stoker/engine/other_gradients.h"
#include "stoker/optim/saved.h"

namespace stoker::engine {

GradAccumulator::MicroBatch::MicroBatch(GradAccumulator& accumulator)
    : in_place_(accumulator.window()) {
  if (accumulator.is_open()) return;
  accumulator.buffers_.drop();
  accumulator.buffers_.take_if_none();
}

GradAccumulator::GradAccumulator(const Context& context, distributed::Strategy& strategy,
                                 UpdateTracker& tracker)
    : context_(context),
      strategy_(strategy),
      tracker_(tracker),
      window_(std::make_shared<Window>(context.optimizer)),
      buffers_(context.model),
      capacity_(context.config.grad_accum_steps) {
  // A budget has no room for them, and an all-reduce writes over them.
  if (!has_budget(context.config) && strategy.world_size() == 1) window_->keep_table_gradients();
}

double GradAccumulator::weigh(double count) {
  if (const std::optional<double> unit = strategy_.unit_count(count)) window_->use_unit(*unit);
  return window_->weigh(count);
}

void GradAccumulator::backward(const Loss& loss, bool retain_graph) {
  const profile::Lap lap = context_.time(profile::Phase::backward);
  // The mean over nothing is NaN, and must not reach the gradients.
  const double weight = weigh(loss.count);
  const bool is_needed_anyway =
      strategy_.needs_every_backward() ||
      (context_.optimizer->holds_gradients() && loss.mean.requires_grad());
  if (weight == 0 && !is_needed_anyway) return;

  const double scale = tracker_.scale_of_loss();
  std::optional<UnscaledGradients> of_others;
  if (tracker_.loss_scale()) {
    of_others.emplace(loss.mean, *context_.model, window_->parameters(), scale);
  }
  strategy_.backward([&] {
    const Span in_trace(phase::kBackward);
    const dispatch::Autocast off(context_.device.type(), std::nullopt);  // A scope may be open.
    const at::Tensor wide = widened(loss.mean);
    if (weight == 0) dispatch::zero_gradients_of_numbers(wide);
    context_.host().backward(wide, at::full_like(wide, weight * scale), retain_graph);
  });
  if (of_others) other_leaves_ = of_others->finish();
}

void GradAccumulator::commit(double count) {
  last_count_ = count;
  window_->add(count);
  context_.stopwatch->count_step();
  context_.host().check_interrupt();
}

void GradAccumulator::commit_step(const Tree& batch, const Tree& output, double count) {
  if (weighs_batches() && !own_count(output) && !batch.find("labels")) guessed_counts_.note(batch);
  checker_.after_step(window_->weigh(count));
  commit(count);
}

void GradAccumulator::commit_empty() {
  const MicroBatch micro_batch(*this);
  commit(0);
}

void GradAccumulator::commit_backward(double count) {
  checker_.after_backward(*window_, window_->weigh(count));
  commit(count);
}

void GradAccumulator::adopt_others_gradients() {
  const std::optional<double> weight = checker_.before_update(*context_.optimizer, *window_);
  if (!weight) return;
  std::vector<at::Tensor> gradients = context_.optimizer->parameters();
  for (at::Tensor& entry : gradients) entry = at::Tensor(entry.grad());
  const Window::InPlace in_place(*window_);
  buffers_.drop();  // They are the other Accelerator's to put back.
  window_->add_gradients(gradients,
                         *weight > 0 ? weigh(*weight) / *weight * tracker_.scale_of_loss() : 0);
  commit(*weight);
}

void GradAccumulator::hold_gradients() {
  // Under a budget no CUDA graph is made, and there is no room for the copies.
  if (!context_.device.is_cpu() && !has_budget(context_.config)) window_->own_gradients();
  window_->hold_gradients();
}

void GradAccumulator::close() {
  buffers_.drop();
  checker_.close_window();
  window_->close();
}

void GradAccumulator::undo_non_finite() {
  buffers_.restore();
  clear_non_finite_gradients(*context_.model, other_leaves_);
}

void GradAccumulator::discard() {
  checker_.close_window();
  window_->close();
  buffers_.restore();
  strategy_.discard_gradients();  // Last, since it may need the memory that the gradients had.
}

void GradAccumulator::save_into(State& state) {
  state.set("window",
            window_->state_dict(optim::parameter_names(*context_.optimizer, *context_.model)));
  state.set("buffers_before_window", is_open() ? buffers_.state_dict() : State());
}

void GradAccumulator::load_from(const State& state) {
  window_->load_state_dict(state["window"],
                           optim::parameter_names(*context_.optimizer, *context_.model));
  const State* buffers = state.find("buffers_before_window");
  buffers && !buffers->is_none() ? buffers_.load_state_dict(*buffers) : buffers_.drop();
  checker_.close_window();
  ends_epoch_ = false;
}

}  // namespace stoker::engine
