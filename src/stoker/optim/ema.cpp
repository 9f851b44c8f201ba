#include "stoker/optim/ema.h"

#include <ATen/ops/empty_like.h>
#include <c10/core/GradMode.h>

#include <string_view>
#include <unordered_map>

#include "stoker/optim/fused_update.h"
#include "stoker/runtime/pool.h"

namespace stoker {
namespace {

at::Tensor copy_in_layout_of(const at::Tensor& weight, const at::Tensor& values) {
  const at::ScalarType type = c10::promoteTypes(weight.scalar_type(), at::kFloat);
  return at::empty_like(weight, weight.options().dtype(type)).copy_(values);
}

/// Writes past autograd's version counter, so that a graph built before a swap survives it.
void overwrite(const at::Tensor& weight, const at::Tensor& values) {
  weight.variable_data().copy_(values);
}

}  // namespace

EMA::EMA(const ModelRef& model, double decay) {
  set_decay(decay);
  runtime::pool::install();
  const c10::NoGradGuard no_grad;
  for (auto& [name, weight] : model->parameters()) {
    if (weight.is_floating_point() || weight.is_complex()) {
      entries_.push_back({std::move(name), weight, copy_in_layout_of(weight, weight)});
    }
  }
}

void EMA::set_decay(double decay) {
  TORCH_CHECK_VALUE(decay >= 0 && decay <= 1, "an EMA's decay must be from 0 to 1, but got ",
                    decay);
  decay_ = decay;
}

void EMA::update() {
  if (driver_.expired()) optim::fused_update({}, /*gradient_scale=*/1, this);
}

EMA::Swap::Swap(EMA& ema) : ema_(&ema) {
  const c10::NoGradGuard no_grad;
  weights_.reserve(ema.entries_.size());
  for (const Entry& entry : ema.entries_) weights_.push_back(entry.weight.clone());
  for (const Entry& entry : ema.entries_) overwrite(entry.weight, entry.average);
  ++ema.swaps_;
}

EMA::Swap::~Swap() {
  for (size_t i = 0; i < weights_.size(); ++i) overwrite(ema_->entries_[i].weight, weights_[i]);
  --ema_->swaps_;
}

EMA::State EMA::state_dict() const {
  State state{decay_, updates_, {}};
  for (const Entry& entry : entries_) state.averages.emplace_back(entry.name, entry.average);
  return state;
}

void EMA::load_state_dict(const State& state) {
  std::unordered_map<std::string_view, at::Tensor> given(state.averages.begin(),
                                                         state.averages.end());
  std::vector<at::Tensor> sources;
  for (const Entry& entry : entries_) {
    const auto found = given.extract(entry.name);
    TORCH_CHECK_VALUE(found, "the EMA state has no average for '", entry.name,
                      "'; it must come from the same model");
    TORCH_CHECK_VALUE(found.mapped().sizes() == entry.weight.sizes(), "the EMA state's '",
                      entry.name, "' has shape ", found.mapped().sizes(), ", but the model's has ",
                      entry.weight.sizes());
    sources.push_back(found.mapped());
  }
  TORCH_CHECK_VALUE(given.empty(), "the EMA state has '", given.begin()->first,
                    "', which the model lacks; it must come from the same model");
  set_decay(state.decay);
  updates_ = state.updates;
  const c10::NoGradGuard no_grad;
  for (size_t i = 0; i < sources.size(); ++i) entries_[i].average.copy_(sources[i]);
}

std::shared_ptr<void> EMA::take_over() {
  std::shared_ptr<void> token = driver_.lock();
  if (!token) driver_ = token = std::make_shared<int>();
  return token;
}

const std::vector<EMA::Entry>& EMA::entries_to_update() {
  TORCH_CHECK(swaps_ == 0,
              "cannot update while the model holds the EMA's averages; leave "
              "average_parameters() first");
  for (Entry& entry : entries_) {
    TORCH_CHECK(entry.average.sizes() == entry.weight.sizes(), "parameter '", entry.name,
                "' changed shape from ", entry.average.sizes(), " to ", entry.weight.sizes(),
                "; make the EMA after the model has its final shape");
    if (entry.average.device() != entry.weight.device() ||
        (entry.weight.is_non_overlapping_and_dense() &&
         !same_layout(entry.average, entry.weight))) {
      entry.average = copy_in_layout_of(entry.weight, entry.average);
    }
  }
  return entries_;
}

}  // namespace stoker
