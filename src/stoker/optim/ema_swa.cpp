#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include <list>

#include "stoker/optim/averages.h"
#include "stoker/optim/optimizer.h"

namespace stoker {
namespace {

double checked_decay(double decay) {
  TORCH_CHECK_VALUE(decay >= 0 && decay <= 1, "an EMA's decay must be from 0 to 1, but got ",
                    decay);
  return decay;
}

/// Keeps a layer in fp32 while its statistics are measured, since a long mean stalls in 16 bits.
class BatchNormGuard {
 public:
  explicit BatchNormGuard(BatchNormLayer layer)
      : layer_(std::move(layer)), count_(layer_.num_batches_tracked.clone()) {
    for (const at::Tensor& tensor : layer_.floats) {
      if (is_half(tensor)) low_precision_.emplace_back(tensor, tensor.variable_data());
    }
    for (const auto& [tensor, data] : low_precision_) tensor.set_data(widened(data));
  }

  ~BatchNormGuard() {
    for (const auto& [tensor, data] : low_precision_) tensor.set_data(data.copy_(tensor));
    layer_.set_momentum(layer_.momentum);
    layer_.num_batches_tracked.copy_(count_);
  }

  BatchNormGuard(const BatchNormGuard&) = delete;
  BatchNormGuard& operator=(const BatchNormGuard&) = delete;

  void set_momentum(double momentum) const { layer_.set_momentum(momentum); }

 private:
  BatchNormLayer layer_;
  at::Tensor count_;
  std::vector<std::pair<at::Tensor, at::Tensor>> low_precision_;
};

}  // namespace

AveragedWeights::AveragedWeights(optim::Averages& averages)
    : averages_(&averages), originals_(averages.swap_in()) {}

AveragedWeights::~AveragedWeights() { averages_->swap_out(originals_); }

void AveragedWeights::keep() {
  for (const auto& [weight, copy] : originals_) {
    if (!weight.is_inference()) weight.unsafeGetTensorImpl()->bump_version();
  }
  originals_.clear();
}

EMA::EMA(const ModelRef& model, double decay, std::optional<at::Device> device, bool warmup)
    : decay_(checked_decay(decay)),
      warmup_(warmup),
      averages_(std::make_unique<optim::Averages>(model, "EMA", device)) {}

EMA::~EMA() = default;

void EMA::set_decay(double decay) { decay_ = checked_decay(decay); }

double EMA::one_minus_decay() const {
  const auto number = static_cast<double>(updates_ + 1);
  return 1 - (warmup_ ? std::min(decay_, (1 + number) / (10 + number)) : decay_);
}

void EMA::update() {
  if (!driver_.expired()) return;
  averages_->update(one_minus_decay());
  count_update();
}

EMA::StateDict EMA::state_dict() const { return {decay_, updates_, averages_->tensors(), warmup_}; }

void EMA::load_state_dict(const StateDict& state) {
  checked_decay(state.decay);
  at_least(0).check("updates", state.updates);
  averages_->load(state.averages);
  decay_ = state.decay;
  updates_ = state.updates;
  warmup_ = state.warmup;
}

SWA::SWA(const ModelRef& model, int64_t swa_start_epoch, double swa_lr,
         std::optional<at::Device> device)
    : start_epoch_(swa_start_epoch),
      lr_(swa_lr),
      averages_(std::make_unique<optim::Averages>(model, "SWA", device)) {
  at_least(0).check("swa_start_epoch", swa_start_epoch);
  at_least(0).check("swa_lr", swa_lr);
}

SWA::~SWA() = default;
SWA::SWA(SWA&&) noexcept = default;
SWA& SWA::operator=(SWA&&) noexcept = default;

Model& SWA::model() const { return averages_->model(); }

void SWA::update(int64_t epoch) {
  if (epoch < start_epoch_) return;
  if (count_ == 0) {
    // An update with no decay would leave the rounding of the copy that the averages began as.
    const c10::NoGradGuard no_grad;
    for (const auto& entry : averages_->entries_to_update()) entry.average.copy_(entry.weight);
  } else {
    averages_->update(1 / static_cast<double>(count_ + 1));
  }
  ++count_;
  if (!optimizer_) return;
  const OptimizerRef& optimizer = *optimizer_;
  optimizer->set_learning_rates(std::vector(optimizer->learning_rates().size(), lr_));
}

void SWA::check_started() const {
  TORCH_CHECK_VALUE(count_ > 0, "SWA has averaged nothing: call update(epoch) for an epoch from ",
                    start_epoch_, " on, or lower swa_start_epoch");
}

void SWA::finalize() {
  check_started();
  AveragedWeights(*averages_).keep();
}

void SWA::finalize_with(c10::function_ref<void(c10::function_ref<void(const Tree&)>)> run) {
  check_started();
  const c10::NoGradGuard no_grad;
  AveragedWeights swap(*averages_);
  const auto restore_modes = c10::make_scope_exit(averages_->model().switch_mode(true));
  std::list<BatchNormGuard> layers;
  for (BatchNormLayer& layer : averages_->model().batch_norms())
    layers.emplace_back(std::move(layer));
  if (layers.empty()) return swap.keep();

  // With these momenta, the running statistics are means that weigh each sample alike.
  double seen = 0;
  run([&](const Tree& batch) {
    const double samples = batch.leading_size();
    seen += samples;
    for (const BatchNormGuard& layer : layers) layer.set_momentum(seen > 0 ? samples / seen : 0);
  });
  TORCH_CHECK_VALUE(seen > 0,
                    "the loader gave no samples to measure BatchNorm's statistics on; pass the "
                    "training loader, and not an iterator that is used up");
  swap.keep();
}

SWA::StateDict SWA::state_dict() const { return {count_, averages_->tensors()}; }

void SWA::load_state_dict(const StateDict& state) {
  at_least(0).check("count", state.count);
  averages_->load(state.averages);
  count_ = state.count;
}

}  // namespace stoker
