#include "stoker/engine/update_tracker.h"

#include "stoker/core/errors.h"

namespace stoker::engine {
namespace {

std::string name_in(const Model& model, const at::Tensor& parameter) {
  for (const auto& [name, candidate] : model.parameters()) {
    if (candidate.is_same(parameter)) return "'" + name + "'";
  }
  return c10::str("a parameter of shape ", parameter.sizes(), " outside the model");
}

}  // namespace

UpdateTracker::UpdateTracker(ModelRef model, const std::optional<LossScaleConfig>& loss_scale)
    : model_(std::move(model)) {
  if (loss_scale) loss_scale_.emplace(*loss_scale);
}

UpdateTracker::~UpdateTracker() {
  try {
    synchronize();
  } catch (const std::exception& error) {
    TORCH_WARN("The last update may be miscounted: ", message_of(error));
  }
}

bool UpdateTracker::record(const optim::UpdateResult& result) {
  counts_.grad_norm = result.grad_norm;
  (latest_skips_ <<= 1).set(0, result.not_finite.defined());
  if (result.not_finite.defined()) {
    record_skip(result.not_finite);
    return false;
  }
  if (loss_scale_) loss_scale_->adjust(/*gradients_are_finite=*/true);
  ++counts_.updates;
  counts_.skips_in_a_row = 0;
  return true;
}

void UpdateTracker::synchronize() {
  if (!pending_) return;
  const std::function<void()> if_skipped = std::exchange(if_skipped_, nullptr);
  const optim::UpdateResult result = std::exchange(pending_, nullptr)->finish();
  if (result.not_finite.defined() && if_skipped) if_skipped();
  record(result);
}

bool UpdateTracker::was_skipped(int64_t attempt) const {
  const auto age = static_cast<size_t>(counts_.updates + counts_.skipped - attempt);
  return age < latest_skips_.size() && latest_skips_[age];
}

UpdateTracker::Counts& UpdateTracker::counts() {
  synchronize();
  return counts_;
}

DynamicLossScale* UpdateTracker::loss_scale() {
  if (loss_scale_) synchronize();
  return loss_scale_ ? &*loss_scale_ : nullptr;
}

State UpdateTracker::state_dict() {
  synchronize();
  return State::Dict{{"updates", counts_.updates},
                     {"skipped", counts_.skipped},
                     {"skips_in_a_row", counts_.skips_in_a_row},
                     {"last_not_finite", counts_.last_not_finite},
                     {"grad_norm", counts_.grad_norm ? State(*counts_.grad_norm) : State()}};
}

void UpdateTracker::load_state_dict(const State& state) {
  const State& norm = state["grad_norm"];
  counts() = {state["updates"].count(), state["skipped"].count(), state["skips_in_a_row"].count(),
              state["last_not_finite"].text(),
              norm.is_none() ? std::nullopt : std::optional(norm.number())};
}

void UpdateTracker::record_skip(const at::Tensor& parameter) {
  ++counts_.skipped;
  counts_.last_not_finite = name_in(*model_, parameter);
  if (loss_scale_) {
    // Overflow is how the scale is found, and is a fault only when the scale can fall no further.
    const bool can_fall = !loss_scale_->is_at_minimum();
    loss_scale_->adjust(/*gradients_are_finite=*/false);
    if (can_fall) return;
  }
  if (++counts_.skips_in_a_row == kMaxSkipsInARow) {
    counts_.skips_in_a_row = 0;
    TORCH_CHECK(false, kMaxSkipsInARow, " updates in a row were skipped; the gradient of ",
                counts_.last_not_finite,
                " is not finite. Check the data and lower the learning rate");
  }
  if (!std::exchange(has_warned_, true)) {
    TORCH_WARN("Stoker skipped an update because the gradient of ", counts_.last_not_finite,
               " is not finite. Further skips are counted in `skipped` and in report().");
  }
}

}  // namespace stoker::engine
