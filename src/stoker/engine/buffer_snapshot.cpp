#include "stoker/engine/buffer_snapshot.h"

#include <ATen/ops/where.h>
#include <c10/core/GradMode.h>

#include "stoker/core/tensors.h"
#include "stoker/dispatch/copy_on_write.h"
#include "stoker/memory/tensor_metadata.h"

namespace stoker::engine {
namespace {

constexpr size_t kLargestEagerCopy = size_t{1} << 16;

/// Large buffers are mostly constants, such as tables and quantised weights. Undefined for none.
at::Tensor kept_copy(const at::Tensor& buffer) {
  if (!memory::is_ordinary(buffer) || !buffer.is_non_overlapping_and_dense()) return {};
  if (buffer.nbytes() <= kLargestEagerCopy) return buffer.clone();
  if (!buffer.is_floating_point()) return {};
  // The memory of a CUDA graph must stay where it is.
  return buffer.is_cpu() ? dispatch::values_now(buffer) : buffer.clone();
}

bool is_unwritten(const at::Tensor& live, const at::Tensor& kept) {
  return live.storage().data() == kept.storage().data() && live.sizes() == kept.sizes();
}

bool has_same_form(const at::Tensor& live, const at::Tensor& kept) {
  return live.sizes() == kept.sizes() && live.dtype() == kept.dtype();
}

}  // namespace

void BufferSnapshot::take() {
  bool is_spoilt = false;
  for_each([&](const std::string& /*name*/, const at::Tensor& live, const at::Tensor& kept) {
    is_spoilt =
        is_spoilt || (live.is_cpu() && live.is_floating_point() && has_same_form(live, kept) &&
                      widened(live).isfinite().lt(widened(kept).isfinite()).any().item<bool>());
  });
  if (!is_spoilt) drop();
  take_if_none();
}

void BufferSnapshot::take_if_none() {
  if (kept_) return;
  const c10::NoGradGuard no_grad;
  std::unordered_map<std::string, at::Tensor> copies;
  for (auto& [name, buffer] : model_->buffers()) {
    if (at::Tensor copy = kept_copy(buffer); copy.defined())
      copies[std::move(name)] = std::move(copy);
  }
  kept_ = std::move(copies);
}

void BufferSnapshot::for_each(
    c10::function_ref<void(const std::string&, const at::Tensor&, const at::Tensor&)> use) const {
  if (!kept_ || kept_->empty()) return;
  const c10::NoGradGuard no_grad;
  // By name, since a forward pass may replace a buffer.
  for (const auto& [name, live] : model_->buffers()) {
    const auto found = kept_->find(name);
    if (found == kept_->end() || !memory::is_ordinary(live)) continue;
    if (!is_unwritten(live, found->second)) use(name, live, found->second);
  }
}

void BufferSnapshot::restore() {
  for_each([](const std::string& /*name*/, const at::Tensor& live, const at::Tensor& kept) {
    // Past the version counter, so that a graph that is still to be used survives.
    has_same_form(live, kept) ? void(live.variable_data().copy_(kept)) : live.set_data(kept);
  });
  drop();
}

void BufferSnapshot::restore_unless(const at::Tensor& flag) {
  for_each([&](const std::string& /*name*/, const at::Tensor& live, const at::Tensor& kept) {
    if (!has_same_form(live, kept)) return;
    live.variable_data().copy_(at::where(flag.to(live.device()).squeeze(), live, kept));
  });
  drop();
}

State BufferSnapshot::state_dict() const {
  State::Dict changed;
  for_each([&](const std::string& name, const at::Tensor& live, const at::Tensor& kept) {
    if (!has_same_form(live, kept) || !live.equal(kept)) changed.emplace_back(name, kept);
  });
  return changed;
}

void BufferSnapshot::load_state_dict(const State& state) {
  drop();
  take_if_none();
  for (const auto& [name, saved] : state.dict()) {
    if (!kept_ || !kept_->contains(name)) continue;
    at::Tensor& kept = kept_->at(name);
    kept = saved.tensor().to(kept.options(), /*non_blocking=*/false, /*copy=*/true);
  }
}

}  // namespace stoker::engine
