#include "stoker/optim/swa.h"

#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include <list>

namespace stoker {
namespace {

/// Lends a layer to a measurement: in fp32, where a long mean would stall in 16 bits.
class Measured {
 public:
  explicit Measured(BatchNormLayer layer)
      : layer_(std::move(layer)), count_(layer_.num_batches_tracked.clone()) {
    for (const at::Tensor& tensor : layer_.floats) {
      if (is_half(tensor)) narrow_.emplace_back(tensor, tensor.variable_data());
    }
    for (const auto& [tensor, data] : narrow_) tensor.set_data(widened(data));
  }

  ~Measured() {
    for (const auto& [tensor, data] : narrow_) tensor.set_data(data.copy_(tensor));
    layer_.set_momentum(layer_.momentum);
    layer_.num_batches_tracked.copy_(count_);
  }

  Measured(const Measured&) = delete;
  Measured& operator=(const Measured&) = delete;

  void set_momentum(double momentum) const { layer_.set_momentum(momentum); }

 private:
  BatchNormLayer layer_;
  at::Tensor count_;
  std::vector<std::pair<at::Tensor, at::Tensor>> narrow_;
};

}  // namespace

SWA::SWA(const ModelRef& model, int64_t swa_start_epoch, double swa_lr,
         std::optional<at::Device> device)
    : start_epoch_(swa_start_epoch), lr_(swa_lr), averages_(model, "SWA", device) {
  at_least(0).check("swa_start_epoch", swa_start_epoch);
  at_least(0).check("swa_lr", swa_lr);
}

void SWA::update(int64_t epoch) {
  if (epoch < start_epoch_) return;
  if (count_ == 0) {
    // A blend at rate 1 would leave the rounding of the copy that the averages began as.
    const c10::NoGradGuard no_grad;
    for (const auto& entry : averages_.entries_to_update()) entry.average.copy_(entry.weight);
  } else {
    averages_.blend(1 / static_cast<double>(count_ + 1));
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
  optim::Averages::Swap(averages_).keep();
}

void SWA::finalize_with(c10::function_ref<void(c10::function_ref<void(const Tree&)>)> run) {
  check_started();
  const c10::NoGradGuard no_grad;
  optim::Averages::Swap swap(averages_);
  const auto restore_modes = c10::make_scope_exit(averages_.model().switch_mode(true));
  std::list<Measured> layers;
  for (BatchNormLayer& layer : averages_.model().batch_norms())
    layers.emplace_back(std::move(layer));
  if (layers.empty()) return swap.keep();

  // With these momenta, the running statistics are means that weigh each sample alike.
  double seen = 0;
  run([&](const Tree& batch) {
    const double samples = batch.leading_size();
    seen += samples;
    for (const Measured& layer : layers) layer.set_momentum(seen > 0 ? samples / seen : 0);
  });
  TORCH_CHECK_VALUE(seen > 0,
                    "the loader gave no samples to measure BatchNorm's statistics on; pass the "
                    "training loader, and not an iterator that is used up");
  swap.keep();
}

void SWA::load_state_dict(const State& state) {
  at_least(0).check("count", state.count);
  averages_.load(state.averages);
  count_ = state.count;
}

}  // namespace stoker
