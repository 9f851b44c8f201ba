#include "stoker/memory/offload/weights.h"

#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/custom_function.h>

#include "stoker/allocator/pool.h"
#include "stoker/dispatch/intercept.h"
#include "stoker/dispatch/route_registry.h"
#include "stoker/dispatch/scope.h"

namespace stoker::memory {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using Direction = OffloadStore::Direction;

/// A gradient and two moments will be made beside each weight.
constexpr int kFootprint = 4;

/// A pass that never ends, as in one long scope, is remembered only this far.
constexpr size_t kMostFetches = size_t{1} << 16;

/// Bounds the work of each fetch, in a model of very many weights.
constexpr size_t kMostPrefetched = 256;

/// Joins a copy that has been made already to its weight.
struct LinkToWeight : torch::autograd::Function<LinkToWeight> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& /*weight*/,
                            const at::Tensor* copy) {
    context->set_materialize_grads(false);
    return *copy;
  }

  static variable_list backward(AutogradContext* /*context*/, const variable_list& gradients) {
    return {gradients[0].defined() ? gradients[0].cpu() : at::Tensor(), {}};
  }
};

// What an op does with an offloaded tensor.

/// Collectives write to their arguments, though their schemas do not say so.
bool is_collective(const c10::FunctionSchema& schema) {
  return schema.name().starts_with("c10d::");
}

at::Tensor copy_if_offloaded(const at::Tensor& tensor) {
  const OffloadBuffer* buffer = OffloadBuffer::of(tensor);
  const auto owner = buffer ? buffer->weights.lock() : nullptr;
  return owner && tensor.numel() > 0 ? owner->device_copy(tensor) : tensor;
}

/// Runs the op on the tensors where they are. Outside a scope, a tensor that is made in the
/// likeness of one on the disk is allocated there too, so that any optimizer's state is.
void run_offloaded(const dispatch::BoxedOp& op, bool is_in_scope) {
  const c10::FunctionSchema& schema = op.schema();
  allocator::Spill* spill = nullptr;
  std::shared_ptr<OffloadedWeights> owner;
  dispatch::for_each_tensor(op.arguments(), [&](const at::Tensor& tensor) {
    const OffloadBuffer* buffer = OffloadBuffer::of(tensor);
    if (!buffer) return;
    if (buffer->spill) spill = buffer->spill;
    if (const auto weights = buffer->weights.lock()) owner = weights;
  });
  if (owner && (schema.is_mutable() || is_collective(schema))) owner->drop_copies();
  {
    const dispatch::NoInterceptGuard inside;
    const bool makes_state = spill && !is_in_scope &&
                             (schema.name().ends_with("_like") || schema.name() == "aten::clone");
    const allocator::SpillGuard results(makes_state ? spill : allocator::SpillGuard::current());
    std::optional<allocator::UnmapGuard> what_it_touches;
    if (schema.is_mutable() || !schema.arguments().front().alias_info()) what_it_touches.emplace();
    op.run();
  }
  if (!is_in_scope || !owner || schema.is_mutable()) return;

  // An op such as `to` or `reshape` may have made a copy and not a view.
  for (c10::IValue& result : op.results()) {
    if (!result.isTensor() || !result.toTensor().is_cpu() || OffloadBuffer::of(result.toTensor()))
      continue;
    const allocator::UnmapGuard what_it_read;
    result = result.toTensor().to(owner->device());
  }
}

/// A weight that is written to, or viewed, stays offloaded. A view is copied when it is read.
void on_offloaded_tensor(const dispatch::BoxedOp& op) {
  const std::vector<c10::Argument>& declared = op.schema().arguments();
  const std::span arguments = op.arguments();
  const bool is_in_scope = dispatch::is_in_own_scope() && !is_collective(op.schema());
  for (size_t i = 0; i < declared.size() && is_in_scope; ++i) {
    if (!declared[i].alias_info()) dispatch::replace_tensors(arguments[i], copy_if_offloaded);
  }
  bool has_offloaded = false;
  dispatch::for_each_tensor(arguments, [&](const at::Tensor& tensor) {
    has_offloaded = has_offloaded || OffloadBuffer::of(tensor);
  });
  has_offloaded ? run_offloaded(op, is_in_scope) : op.run();
}

constexpr dispatch::Interceptor kInterceptor{
    [](const at::Tensor& tensor) { return OffloadBuffer::of(tensor) != nullptr; },
    &on_offloaded_tensor};

}  // namespace

at::Tensor OffloadedWeights::Source::bytes() const {
  const auto storage = buffer.lock();
  return storage ? bytes_of(storage, first, count) : at::Tensor();
}

OffloadedWeights::OffloadedWeights(ModelRef model, std::shared_ptr<OffloadStore> store,
                                   bool is_exclusive)
    : model_(std::move(model)), store_(std::move(store)), is_exclusive_(is_exclusive) {}

bool is_exclusively_offloaded(const at::Tensor& weight) {
  const OffloadBuffer* buffer = OffloadBuffer::of(weight);
  const auto owner = buffer ? buffer->weights.lock() : nullptr;
  return owner && owner->is_exclusive();
}

std::vector<at::Tensor> offloadable_weights(const Model& model, c10::Device device,
                                            bool include_exclusive) {
  std::vector<at::Tensor> found;
  for (const auto& [name, weight] : model.parameters()) {
    // Quantised weights are read by their kernels without an op.
    if (weight.is_floating_point() && can_offload(weight, device) &&
        (include_exclusive || !is_exclusively_offloaded(weight))) {
      found.push_back(weight);
    }
  }
  return found;
}

std::vector<at::Tensor> OffloadedWeights::candidates() const {
  return offloadable_weights(*model_, device(), is_exclusive_);
}

void OffloadedWeights::adopt() {
  route_offloaded_tensors();
  std::vector<at::Tensor> weights = candidates();
  const bool is_in_order =
      is_active() && std::ranges::all_of(weights, [&](const at::Tensor& weight) {
        const OffloadBuffer* buffer = OffloadBuffer::of(weight);
        return buffer && buffer->weights.lock().get() == this;
      });
  if (!is_in_order) {
    move_to_store(weights, *store_, kFootprint);
    move_to_store(gradients_of(weights), *store_, /*footprint=*/0);
    for (const at::Tensor& weight : weights) OffloadBuffer::of(weight)->weights = weak_from_this();
    std::vector<at::Tensor> others = weights_and_buffers(*model_);
    std::erase_if(others, &OffloadBuffer::of);
    move_to_device(others, *store_);
    if (device().is_cpu()) allocator::pool::release_free_pages();
  }
  weights_ = std::move(weights);
  hook_gradients();
}

/// A gradient that is added to comes to the device for that, so that a budget counts it.
void OffloadedWeights::hook_gradients() {
  hooks_.emplace(
      weights_,
      [this](size_t i) {
        if (device().is_cpu()) move_to_device(gradients_of({&weights_[i], 1}), *store_);
        return true;
      },
      [this](size_t i) {
        const OffloadBuffer* buffer = OffloadBuffer::of(weights_[i]);
        at::Tensor& gradient = weights_[i].mutable_grad();
        if (!buffer || !buffer->spill || !can_offload(gradient, at::kCPU) ||
            gradient.requires_grad()) {
          return;
        }
        move_to_store({&gradient, 1}, *store_, kFootprint);
      });
}

void OffloadedWeights::release() {
  end_pass();
  hooks_.reset();
  weights_.clear();
  expected_.clear();
  const std::vector<at::Tensor> weights = candidates();
  move_to_device(weights, *store_);
  move_to_device(gradients_of(weights), *store_);
}

void OffloadedWeights::drop_copies() {
  const std::scoped_lock lock(mutex_);
  prefetched_.clear();
}

void OffloadedWeights::end_pass() {
  const std::scoped_lock lock(mutex_);
  // An evaluation follows the start of a training pass's order, and does not replace it.
  const bool was_as_expected =
      this_pass_.size() <= expected_.size() &&
      std::ranges::equal(this_pass_, std::span(expected_).first(this_pass_.size()), {},
                         &Fetch::source, &Fetch::source);
  if (!was_as_expected) expected_ = std::move(this_pass_);
  this_pass_.clear();
  position_ = 0;
  prefetched_.clear();
  device_copies_.clear();
}

c10::Storage OffloadedWeights::fetch(const Fetch& wanted) {
  const std::scoped_lock lock(mutex_);
  const allocator::SpillGuard on_device(nullptr);
  if (this_pass_.size() < kMostFetches) this_pass_.push_back(wanted);
  const auto found =
      std::ranges::find(std::span(expected_).subspan(position_), wanted.source, &Fetch::source);
  c10::Storage copy;
  if (const size_t index = std::to_address(found) - expected_.data(); index < expected_.size()) {
    position_ = index + 1;
    for (; !prefetched_.empty() && prefetched_.front().index <= index; prefetched_.pop_front()) {
      Prefetch& prefetched = prefetched_.front();
      if (prefetched.index < index || !prefetched.version.is_current()) continue;
      prefetched.transfer.wait();
      copy = std::move(prefetched.copy);
    }
  }
  if (!copy) {
    const at::Tensor bytes = wanted.source.bytes();
    TORCH_CHECK(bytes.defined(), "an offloaded weight was replaced between forward and backward");
    copy = new_storage(bytes.numel(), device());
    store_->copy(Direction::to_device, bytes_of(copy), {bytes});
  }
  prefetch();
  return copy;
}

void OffloadedWeights::prefetch() {
  int64_t held = 0;
  for (const Prefetch& prefetched : prefetched_) held += size_of(prefetched.copy);
  const size_t end = std::min(expected_.size(), position_ + kMostPrefetched);
  for (size_t index = prefetched_.empty() ? position_ : prefetched_.back().index + 1; index < end;
       ++index) {
    const Fetch& next = expected_[index];
    if (next.source.count > prefetch_bytes_) continue;  // It never could be.
    held += next.source.count;
    const at::Tensor bytes = next.source.bytes();
    if (held > prefetch_bytes_ || !bytes.defined()) return;
    const c10::Storage copy = new_storage(bytes.numel(), device());
    prefetched_.push_back({index, next.version.renewed(), copy,
                           store_->start_copy(Direction::to_device, bytes_of(copy), {bytes})});
  }
}

at::Tensor OffloadedWeights::device_copy(const at::Tensor& weight) {
  const at::Tensor bytes = bytes_spanned_by(weight);
  const Fetch wanted{{weight.storage().getWeakStorageImpl(), bytes.storage_offset(), bytes.numel()},
                     Version(weight)};
  at::Tensor copy = TensorMetadata(weight).at_start_of(fetch(wanted));
  if (!c10::GradMode::is_enabled()) return copy;

  const std::scoped_lock lock(mutex_);
  std::erase_if(device_copies_, [](const DeviceCopy& each) { return each.copy.expired(); });
  device_copies_.push_back({copy.storage().getWeakStorageImpl(), wanted});
  if (!weight.requires_grad()) return copy;
  copy = LinkToWeight::apply(weight, &copy);
  dispatch::name_as_weight_copy(copy);
  return copy;
}

dispatch::Unpack OffloadedWeights::pack(const at::Tensor& tensor) {
  if (!is_ordinary(tensor)) return nullptr;
  const std::scoped_lock lock(mutex_);
  const auto found =
      std::ranges::find(device_copies_, tensor.storage().unsafeGetStorageImpl(),
                        [](const DeviceCopy& v) { return v.copy._unsafe_get_target(); });
  if (found == device_copies_.end()) return nullptr;
  return [self = shared_from_this(), wanted = found->fetch, metadata = TensorMetadata(tensor)] {
    wanted.version.check();
    return metadata.within(self->fetch(wanted));
  };
}

void route_offloaded_tensors() {
  dispatch::install_routes();
  dispatch::offloaded_interceptor = &kInterceptor;
}

}  // namespace stoker::memory
