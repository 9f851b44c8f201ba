#include "stoker/ops/logit_family.h"

#include <c10/core/Event.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/StreamGuard.h>

#include <ranges>
#include <unordered_map>

#include "stoker/core/fork_safe_mutex.h"
#include "stoker/dispatch/copy_on_write.h"
#include "stoker/dispatch/graph.h"
#include "stoker/dispatch/modes.h"
#include "stoker/dispatch/saved_tensors.h"
#include "stoker/hardware/device.h"
#include "stoker/ops/deferred.h"
#include "stoker/runtime/work_counts.h"

namespace stoker::ops {
namespace {

/// Whoever happens to read the logits, no mode, tracer or autocast has a say in making them.
struct AsTheHeadRan {
  c10::InferenceMode ordinary{false};
  dispatch::NoModesGuard keys;
  c10::NoGradGuard no_grad;
};

/// Guarded by the fork-safe mutex of `LogitFamily`.
std::vector<std::weak_ptr<LogitFamily>>& listed_families() {
  static auto& families = *new std::vector<std::weak_ptr<LogitFamily>>;
  return families;
}

}  // namespace

LogitFamily::LogitFamily(const Head& head, const at::Tensor& logits)
    : recipe_({{dispatch::values_now(head.input), dispatch::values_now(head.weight),
                head.bias.defined() ? dispatch::values_now(head.bias) : at::Tensor()},
               head.weight.tensor_data(),
               logits}),
      awaits_loss_(c10::GradMode::is_enabled()),
      stream_(current_stream(logits.device())),
      thread_(dispatch::autograd_thread_id()),
      node_(dispatch::next_node()),
      saved_tensor_hook_(dispatch::innermost_python_hook()) {}

std::shared_ptr<LogitFamily> LogitFamily::of(const Head& head, const at::Tensor& logits) {
  shed_old_weights();
  std::shared_ptr<LogitFamily> family(new LogitFamily(head, logits));
  const std::scoped_lock lock(fork_safe_mutex<LogitFamily>());
  listed_families().push_back(family);
  return family;
}

std::vector<std::shared_ptr<LogitFamily>> LogitFamily::all_deferred() {
  std::vector<std::shared_ptr<LogitFamily>> families;
  const std::scoped_lock lock(fork_safe_mutex<LogitFamily>());
  for (const auto& weak : listed_families()) {
    if (auto family = weak.lock(); family) families.push_back(std::move(family));
  }
  std::erase_if(families, [](const auto& family) { return family->is_stored(); });
  listed_families().assign(families.begin(), families.end());
  return families;
}

/// A loop that collects its logits would collect a weight with each. The latest are spared, since
/// most loops still hold them now, and drop them unread.
void LogitFamily::shed_old_weights() {
  const std::vector<std::shared_ptr<LogitFamily>> families = all_deferred();
  std::unordered_map<const void*, const void*> latest;
  for (const auto& family : std::views::reverse(families)) {
    const std::optional<Burden> burden = family->burden();
    if (!burden) continue;
    const void* const spared = latest.emplace(burden->successor, burden->data).first->second;
    if (burden->data != spared) family->store();
  }
}

std::optional<LogitFamily::Burden> LogitFamily::burden() const {
  const std::scoped_lock lock(mutex_);
  if (!recipe_) return std::nullopt;
  const c10::Storage& kept = recipe_->head.weight.storage();
  const c10::Storage& given = recipe_->given_weight.storage();
  if (kept.nbytes() <= recipe_->logits.nbytes()) return std::nullopt;
  // Otherwise a loss's rounding would depend on where the weight lives.
  if (awaits_loss_) return std::nullopt;
  if (given.unique()) return Burden{kept.data(), nullptr};
  if (given.data() != kept.data()) return Burden{kept.data(), given.unsafeGetStorageImpl()};
  return std::nullopt;
}

void LogitFamily::store() {
  if (is_stored_) return;
  std::optional<Recipe> used;  // Freeing a tensor may need Python's lock, so it outlives ours.
  const std::scoped_lock lock(mutex_);
  if (!recipe_) return;
  const AsTheHeadRan as_then;
  const c10::Stream readers = current_stream(stream_.device());
  const c10::StreamGuard heads(stream_);

  auto& [head, given_weight, logits, steps] = *recipe_;
  for (Step& step : std::views::reverse(steps)) {
    if (step.result.defined() && step.result.storage().unique()) step = {};
  }
  dispatch::give_memory_to(logits);
  head.logits_into(logits.view({-1, head.classes()}), head.input);
  for (Step& step : steps) {
    if (!step.run) continue;
    dispatch::give_memory_to(step.result);
    step.run(step.result, step.source);
  }
  if (readers != stream_) {
    c10::Event made(stream_.device_type());
    made.record(stream_);
    made.block(readers);
  }
  runtime::count_work(runtime::Work::unstored_logits, -static_cast<double>(spared_bytes_));
  used.swap(recipe_);
  is_stored_ = true;
}

void LogitFamily::add(Step step) {
  const std::scoped_lock lock(mutex_);
  if (recipe_) return recipe_->steps.push_back(std::move(step));
  const AsTheHeadRan as_then;  // Another thread has just read them.
  dispatch::give_memory_to(step.result);
  step.run(step.result, step.source);
}

std::optional<Head> LogitFamily::head_for_loss(int64_t bytes, bool needs_gradient) {
  const std::scoped_lock lock(mutex_);
  if (!recipe_ || (needs_gradient && std::exchange(has_trained_, true))) return std::nullopt;
  awaits_loss_ = false;
  if (bytes > spared_bytes_) {
    runtime::count_work(runtime::Work::unstored_logits, static_cast<double>(bytes - spared_bytes_));
    spared_bytes_ = bytes;
  }
  return recipe_->head;
}

at::Tensor LogitFamily::weight() const {
  const std::scoped_lock lock(mutex_);
  return recipe_ ? recipe_->given_weight : at::Tensor();
}

bool LogitFamily::is_of_this_thread_since(uint64_t first_node) const {
  return thread_ == dispatch::autograd_thread_id() && node_ >= first_node;
}

bool LogitFamily::is_in_later_checkpoint() const {
  const void* const hook = dispatch::innermost_python_hook();
  return hook && hook != saved_tensor_hook_;
}

void store_deferred_since(uint64_t first_node) {
  for (const auto& family : LogitFamily::all_deferred()) {
    if (family->is_of_this_thread_since(first_node)) family->store();
  }
}

std::vector<at::Tensor> weights_of_deferred() {
  std::vector<at::Tensor> weights;
  for (const auto& family : LogitFamily::all_deferred()) {
    if (at::Tensor weight = family->weight(); weight.defined()) weights.push_back(weight);
  }
  return weights;
}

}  // namespace stoker::ops
