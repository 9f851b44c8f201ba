#include "stoker/optim/averages.h"

#include <ATen/ops/empty_like.h>
#include <ATen/ops/where.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <cstring>
#include <string_view>
#include <unordered_map>
#include <utility>

#include "stoker/allocator/spill.h"
#include "stoker/dispatch/copy_on_write.h"
#include "stoker/dispatch/intercept.h"
#include "stoker/dispatch/scope.h"
#include "stoker/hardware/device.h"
#include "stoker/optim/fused_update.h"

namespace stoker::optim {
namespace {

bool has_same_memory(const at::Tensor& a, const at::Tensor& b) {
  return is_plain_cpu(a) && is_plain_cpu(b) && a.const_data_ptr() == b.const_data_ptr() &&
         a.dtype() == b.dtype() && a.sizes() == b.sizes() && a.strides() == b.strides();
}

/// Writes past autograd's version counter, so that a graph built before a swap survives it.
void overwrite(const at::Tensor& weight, const at::Tensor& values) {
  if (!has_same_memory(weight, values)) weight.variable_data().copy_(values);
}

/// Expanded, sparse and quantised buffers cannot be written element by element.
bool can_average(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && !tensor.is_quantized() &&
         (tensor.is_non_overlapping_and_dense() || std::ranges::count(tensor.strides(), 0) == 0);
}

/// A mask holds only 0 and 1, or in attention 0 and what stands for minus infinity.
constexpr float kMaskedOut = -1e4;

void copy_if_mask(const at::Tensor& buffer, const at::Tensor& average) {
  if (is_plain_float(buffer) && buffer.is_non_overlapping_and_dense()) {
    const auto fits = [](float value) { return value == 0 || value == 1 || value <= kMaskedOut; };
    if (std::all_of(floats(buffer), floats(buffer) + buffer.numel(), fits)) average.copy_(buffer);
    return;
  }
  // With no wait for a GPU.
  const at::Tensor values = buffer.to(average.options());
  const at::Tensor fits = values.eq(0).logical_or(values.eq(1)).logical_or(values.le(kMaskedOut));
  average.copy_(at::where(fits.all(), values, average));
}

}  // namespace

Averages::Averages(ModelRef model, const char* owner, std::optional<at::Device> device)
    : model_(std::move(model)), owner_(owner) {
  if (device) device_ = choose_device(device);
  dispatch::install_pool();
  for (auto& [name, weight] : model_->parameters()) {
    if (!can_average(weight)) continue;
    if (can_share(weight)) dispatch::make_shareable(weight);
    entries_.push_back(
        {std::move(name), weight,
         can_share(weight) ? dispatch::values_now(weight) : copy_for(weight, weight)});
  }
  parameters_ = entries_.size();
  follow_buffers();
}

bool Averages::Entry::is_shared() const { return has_same_memory(weight, average); }

/// A view would share all of its base, and be copied with it when any part of that changes.
bool Averages::can_share(const at::Tensor& weight) const {
  return shares_ && !weight.requires_grad() && is_plain_float(weight) &&
         !dispatch::is_intercepted(weight) && !weight.is_inference() &&
         device_.value_or(at::kCPU).is_cpu() && weight.is_non_overlapping_and_dense() &&
         weight.nbytes() == weight.storage().nbytes();
}

/// So that a resumed run needs no more memory than the first.
void Averages::share_where_equal() {
  for (const Entry& entry : std::span(entries_).first(parameters_)) {
    const auto& [name, weight, average] = entry;
    if (can_share(weight) && !entry.is_shared() && is_plain_float(average) &&
        std::memcmp(floats(weight), floats(average), weight.nbytes()) == 0) {
      average.set_(dispatch::values_now(weight));
    }
  }
}

void Averages::stop_sharing() {
  shares_ = false;
  for (const Entry& entry : entries_) {
    if (!entry.is_shared()) continue;
    // The first to ask is given a copy, and the second the memory itself.
    entry.average.mutable_data_ptr();
    entry.weight.mutable_data_ptr();
  }
}

at::Tensor Averages::copy_for(const at::Tensor& weight, const at::Tensor& values) const {
  const c10::NoGradGuard no_grad;
  const bool is_low_precision = weight.is_floating_point() && weight.element_size() < 4;
  return at::empty_like(weight, weight.options()
                                    .dtype(is_low_precision ? at::kFloat : weight.scalar_type())
                                    .device(device_.value_or(weight.device())))
      .copy_(values);
}

/// A model may replace a buffer at any time, as moving it does. One of a new shape starts afresh.
void Averages::follow_buffers() {
  NamedTensors buffers = model_->buffers();
  std::unordered_map<std::string, at::Tensor> known;
  for (Entry& entry : std::span(entries_).subspan(parameters_)) known[entry.name] = entry.average;
  std::vector<Entry> followed;
  for (auto& [name, buffer] : buffers) {
    if (!can_average(buffer)) continue;
    const at::Tensor& old = known[name];
    const bool fits = old.defined() && old.sizes() == buffer.sizes();
    followed.push_back({std::move(name), buffer, fits ? old : copy_for(buffer, buffer)});
  }
  entries_.resize(parameters_);
  std::ranges::move(followed, std::back_inserter(entries_));
}

std::span<const Averages::Entry> Averages::entries_to_update() {
  TORCH_CHECK(swaps_ == 0, "cannot update while the model holds the ", owner_,
              "'s averages; leave average_parameters() first");
  follow_buffers();
  for (Entry& entry : entries_) {
    TORCH_CHECK(entry.average.sizes() == entry.weight.sizes(), "parameter '", entry.name,
                "' changed shape from ", entry.average.sizes(), " to ", entry.weight.sizes(),
                "; make the ", owner_, " after the model has its final shape");
    if (entry.average.device() != device_.value_or(entry.weight.device()) ||
        (entry.weight.is_non_overlapping_and_dense() &&
         !same_layout(entry.average, entry.weight))) {
      entry.average = copy_for(entry.weight, entry.average);
    }
  }
  return entries_;
}

std::span<const Averages::Entry> Averages::entries_to_average() {
  const c10::NoGradGuard no_grad;
  for (const auto& [name, buffer, average] : entries_to_update().subspan(parameters_)) {
    const bool is_statistic = name.ends_with("running_mean") || name.ends_with("running_var");
    if (buffer.is_floating_point() && !is_statistic) copy_if_mask(buffer, average);
  }
  if (std::exchange(was_loaded_, false)) share_where_equal();
  return entries_;
}

void Averages::update(double one_minus_decay) {
  fused_update({}, 1, {entries_to_average(), one_minus_decay});
}

AveragedWeights::Originals Averages::swap_in() {
  const c10::NoGradGuard no_grad;
  const allocator::UnmapGuard in_case_of_offload;
  follow_buffers();
  AveragedWeights::Originals originals;
  // The weights wait where the averages are kept.
  for (const Entry& entry : entries_) {
    allocator::Spill* const spill = allocator::Spill::of(entry.average.storage().data());
    const allocator::SpillGuard beside_it(spill ? spill : allocator::SpillGuard::current());
    originals.emplace_back(entry.weight,
                           entry.is_shared()
                               ? dispatch::values_now(entry.weight)
                               : entry.weight.to(entry.average.device(), entry.weight.scalar_type(),
                                                 /*non_blocking=*/false, /*copy=*/true));
  }
  for (const Entry& entry : entries_) overwrite(entry.weight, entry.average);
  ++swaps_;
  return originals;
}

void Averages::swap_out(const AveragedWeights::Originals& originals) {
  const allocator::UnmapGuard in_case_of_offload;
  for (const auto& [weight, copy] : originals) overwrite(weight, copy);
  --swaps_;
}

NamedTensors Averages::tensors() const {
  NamedTensors named;
  for (const Entry& entry : entries_) named.emplace_back(entry.name, entry.average);
  return named;
}

void Averages::load(const NamedTensors& saved) {
  follow_buffers();
  std::unordered_map<std::string_view, at::Tensor> given(saved.begin(), saved.end());
  std::vector<at::Tensor> sources;
  for (const Entry& entry : entries_) {
    const auto found = given.extract(entry.name);
    TORCH_CHECK_VALUE(found, "the ", owner_, " state has no average for '", entry.name,
                      "'; it must come from the same model");
    TORCH_CHECK_VALUE(found.mapped().sizes() == entry.weight.sizes(), "the ", owner_, " state's '",
                      entry.name, "' has shape ", found.mapped().sizes(), ", but the model's has ",
                      entry.weight.sizes());
    sources.push_back(found.mapped());
  }
  TORCH_CHECK_VALUE(given.empty(), "the ", owner_, " state has '", given.begin()->first,
                    "', which the model lacks; it must come from the same model");
  const c10::NoGradGuard no_grad;
  for (size_t i = 0; i < sources.size(); ++i) entries_[i].average.copy_(sources[i]);
  was_loaded_ = true;
}

}  // namespace stoker::optim
