#include "stoker/accelerator.h"

#include <c10/core/GradMode.h>

#include "stoker/engine/engine.h"

namespace stoker {

Accelerator::Accelerator(ModelRef model, OptimizerRef optimizer, AcceleratorConfig config,
                         Attachments attachments)
    : engine_(std::make_unique<engine::Engine>(engine::Context(
          std::move(model), std::move(optimizer), std::move(config), std::move(attachments)))) {}

Accelerator::Accelerator(Accelerator&&) noexcept = default;
Accelerator& Accelerator::operator=(Accelerator&&) noexcept = default;
Accelerator::~Accelerator() = default;

Accelerator::Scope::Scope(Accelerator& accelerator)
    : scope_(std::make_shared<engine::Scope>(accelerator.engine())) {}

at::Tensor Accelerator::step(const Tree& batch, const Forward& forward) {
  return engine_->step(batch, forward);
}

void Accelerator::backward(const at::Tensor& loss, double count, bool retain_graph) {
  engine_->backward({loss, count}, retain_graph);
}

void Accelerator::update() { engine_->update(); }
void Accelerator::flush() { engine_->updater.flush(); }
void Accelerator::discard() { engine_->accumulator.discard(); }
void Accelerator::end_epoch() { engine_->updater.end_epoch(); }
Epoch Accelerator::dataloader() { return Epoch(engine_->epochs); }
int64_t Accelerator::epoch() const { return engine_->cursor.position().epoch; }

void Accelerator::save(const Path& directory, bool background) {
  engine_->checkpointer.save(engine_->checkpointer.parts(), directory, background);
}

void Accelerator::wait_for_save() { engine_->checkpointer.wait_for_save(); }
void Accelerator::load(const Path& directory) { engine_->checkpointer.load(directory); }
State Accelerator::state_dict() { return engine_->checkpointer.state_dict(); }
void Accelerator::load_state_dict(const State& state) {
  engine_->checkpointer.load_state_dict(state);
}

void Accelerator::register_state(const std::string& name, Stateful&& object, bool required) {
  engine_->checkpointer.register_state(name, std::move(object), required);
}

Tree Accelerator::evaluate(const Tree& batch, const Forward& forward) {
  const c10::NoGradGuard no_grad;
  const engine::Scope tuned(*engine_);
  return engine_->executor->evaluate(engine_->context.prepare(batch), forward);
}

const TrainingPlan& Accelerator::plan_for(const Tree& batch, const Forward& forward) {
  return engine_->executor->plan_for(batch, forward, engine_->accumulator);
}

const TrainingPlan* Accelerator::plan() const { return engine_->executor->plan(); }
Report Accelerator::report() const { return engine::describe(*engine_); }

int64_t Accelerator::rank() const { return engine_->strategy->rank(); }
int64_t Accelerator::world_size() const { return engine_->strategy->world_size(); }
int64_t Accelerator::data_rank() const { return engine_->strategy->data_rank(); }
int64_t Accelerator::data_ranks() const { return engine_->strategy->data_ranks(); }
State Accelerator::full_state_dict() { return engine_->strategy->full_state_dict(); }

Tree Accelerator::gather_for_metrics(const Tree& tree) {
  return engine_->strategy->all_gather_rows(tree.map([](const at::Tensor& tensor) {
    return tensor.dim() == 0 ? tensor.detach().unsqueeze(0) : tensor.detach();
  }));
}

std::map<std::string, int64_t> Accelerator::bytes_sent() const {
  return engine_->strategy->bytes_sent();
}

Model& Accelerator::model() const { return *engine_->context.model; }
Optimizer& Accelerator::optimizer() const { return *engine_->context.optimizer; }
const AcceleratorConfig& Accelerator::config() const { return engine_->context.config; }
at::Device Accelerator::device() const { return engine_->context.device; }
const Precision& Accelerator::precision() const { return engine_->context.precision; }
int64_t Accelerator::updates() const { return engine_->tracker.counts().updates; }
int64_t Accelerator::skipped() const { return engine_->tracker.counts().skipped; }
std::optional<double> Accelerator::grad_norm() const { return engine_->tracker.counts().grad_norm; }
DynamicLossScale* Accelerator::loss_scale() { return engine_->tracker.loss_scale(); }
const Tree& Accelerator::last_output() const { return engine_->last_output; }

Epoch::Epoch(engine::EpochIterator& epochs) : epochs_(&epochs) { epochs.begin(); }
Epoch::~Epoch() { epochs_->abandon(); }

Epoch::Iterator& Epoch::Iterator::operator++() {
  std::optional<Tree> batch = epochs_->next_or_end();
  is_at_end_ = !batch;
  batch_ = std::move(batch).value_or(Tree());
  return *this;
}

}  // namespace stoker
