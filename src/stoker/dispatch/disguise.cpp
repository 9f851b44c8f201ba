#include "stoker/dispatch/disguise.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/CPUAllocator.h>
#include <torch/csrc/autograd/variable.h>

#include <atomic>
#include <mutex>

#include "stoker/dispatch/copy_on_write.h"
#include "stoker/dispatch/lazy_tensor.h"
#include "stoker/dispatch/modes.h"

namespace stoker::dispatch {
namespace {

constexpr auto kContiguous = at::MemoryFormat::Contiguous;

c10::Storage without_memory() {
  return {c10::Storage::use_byte_size_t(), 0, c10::DataPtr(nullptr, at::kCPU),
          c10::GetCPUAllocator(), /*resizable=*/true};
}

/// Marks a tensor that has been put in order. Unlike its class, this lasts through `detach`, and so
/// through the hooks that a saved tensor may pass.
struct OnceDisguised final : c10::BackendMeta {};

/// No tracer or mode is to see a change of layout: without Stoker, it would not happen.
class DisguisedImpl final : public LazyTensorImpl {
 public:
  explicit DisguisedImpl(const c10::TensorImpl& stored)
      : LazyTensorImpl(stored.storage(), stored, stored.version_counter(), /*may_change=*/true),
        stored_strides_(stored.strides()) {
    empty_tensor_restride(kContiguous);
    // Autograd would otherwise ask for a gradient's memory, to see whether it can add in place.
    is_non_overlapping_and_dense_ = false;
  }

  static DisguisedImpl* of(const at::Tensor& tensor) { return as<DisguisedImpl>(tensor); }

  bool is_materialized() const override { return is_in_order_; }

  /// An intercepted tensor over the same memory, with no history.
  at::Tensor stored() const {
    const std::scoped_lock lock(mutex_);
    prepare_memory();
    return alias(version_counter());
  }

  std::shared_ptr<const Recipe> recipe() const {
    const std::scoped_lock lock(mutex_);
    return recipe_;
  }

  void set_recipe(std::shared_ptr<const Recipe> recipe) {
    const std::scoped_lock lock(mutex_);
    recipe_ = std::move(recipe);
    if (storage_.nbytes() > 0) storage_ = without_memory();
  }

  std::shared_ptr<const ChannelSums> sums() const {
    const std::scoped_lock lock(mutex_);
    return sums_;
  }

  void set_sums(std::shared_ptr<const ChannelSums> sums) {
    const std::scoped_lock lock(mutex_);
    sums_ = std::move(sums);
  }

  std::shared_ptr<const Exposure> exposure() {
    const std::scoped_lock lock(mutex_);
    const int64_t version = is_inference() ? 0 : version_counter().current_version();
    if (!exposure_ || exposure_->version != version) {
      exposure_ = std::make_shared<Exposure>(Exposure{.version = version});
    }
    return exposure_;
  }

  /// The tensor gets new memory. What autograd has saved of it keeps the old.
  void put_in_order(bool is_exposed = false) {
    if (is_in_order_) return;
    const std::scoped_lock lock(mutex_);
    if (is_in_order_) return;
    prepare_memory();
    const UntracedGuard untraced;
    at::Tensor old = plain_alias();
    storage_ = copy_in_format(old, kContiguous).storage();
    storage_offset_ = 0;
    is_non_overlapping_and_dense_ = true;
    if (!old.storage().unique()) saved_ = std::move(old);
    set_backend_meta(c10::make_intrusive<OnceDisguised>());
    is_in_order_ = true;
    if (is_exposed && exposure_) stop_intercepting(exposure_->memory = alias(version_counter()));
  }

  /// Autograd does not notice a write to raw memory, and its backward pass reads the new values.
  void update_what_was_saved() {
    const std::scoped_lock lock(mutex_);
    const UntracedGuard untraced;
    if (saved_.defined()) std::exchange(saved_, {}).copy_(plain_alias());
  }

  void forget_what_was_saved() {
    const std::scoped_lock lock(mutex_);
    saved_.reset();
  }

  void release_resources() override {
    TensorImpl::release_resources();
    saved_.reset();
    recipe_.reset();
    exposure_.reset();
  }

 private:
  void expose() const override {
    const_cast<DisguisedImpl*>(this)->put_in_order(/*is_exposed=*/true);
  }

  void prepare_memory() const {
    sums_.reset();
    if (!recipe_) return;
    const UntracedGuard untraced;
    storage_.set_data_ptr_noswap(storage_.allocator()->allocate(numel() * itemsize()));
    storage_.set_nbytes(numel() * itemsize());
    recipe_->write(plain_alias());
    recipe_.reset();
  }

  at::Tensor alias(const c10::VariableVersion& version) const {
    at::Tensor tensor =
        at::detail::make_tensor<TensorImpl>(c10::Storage(storage_), key_set_, dtype());
    TensorImpl* const impl = tensor.unsafeGetTensorImpl();
    copy_tensor_metadata(this, impl, version, /*allow_tensor_metadata_change=*/true);
    if (!is_in_order_) impl->set_sizes_and_strides(sizes(), stored_strides_);
    return tensor;
  }

  at::Tensor plain_alias() const {
    return plain_tensor_over(storage_, dtype(), sizes(),
                             is_in_order_ ? strides() : at::IntArrayRef(stored_strides_),
                             storage_offset_);
  }

  c10::DimVector stored_strides_;
  at::Tensor saved_;  ///< The old memory, from when it is put in order until the tensor's next op.
  mutable std::shared_ptr<const Recipe> recipe_;
  mutable std::shared_ptr<const ChannelSums> sums_;
  std::shared_ptr<Exposure> exposure_;
  std::atomic<bool> is_in_order_ = false;
  mutable std::mutex mutex_;
};

at::Tensor with_history_of(const at::Tensor& original, at::Tensor alias) {
  if (original.grad_fn()) {
    torch::autograd::impl::set_gradient_edge(alias, torch::autograd::impl::gradient_edge(original));
  } else if (original.requires_grad()) {
    alias.set_requires_grad(true);
  }
  return alias;
}

}  // namespace

bool is_disguised(const at::Tensor& tensor) {
  const DisguisedImpl* impl = DisguisedImpl::of(tensor);
  return impl && !impl->is_materialized();
}

bool was_disguised(const at::Tensor& tensor) {
  return dynamic_cast<OnceDisguised*>(tensor.unsafeGetTensorImpl()->get_backend_meta()) != nullptr;
}

at::Tensor disguised(const at::Tensor& stored) {
  return with_history_of(stored,
                         at::detail::make_tensor<DisguisedImpl>(*stored.unsafeGetTensorImpl()));
}

at::Tensor undisguised(const at::Tensor& tensor) {
  return is_disguised(tensor) ? with_history_of(tensor, DisguisedImpl::of(tensor)->stored())
                              : tensor;
}

at::Tensor disguised_again(const at::Tensor& tensor) {
  if (!is_intercepted(tensor) || tensor.is_contiguous()) return tensor;
  return interceptor_of(c10::IValue(tensor)) ? tensor : disguised(tensor);
}

void put_in_order(const at::Tensor& intercepted) {
  DisguisedImpl* const disguise = DisguisedImpl::of(intercepted);
  stop_intercepting(intercepted);
  if (disguise) {
    disguise->put_in_order();
    return disguise->forget_what_was_saved();
  }
  if (intercepted.is_view()) return;
  c10::TensorImpl* const target = intercepted.unsafeGetTensorImpl();
  if (!intercepted.is_contiguous()) {
    const UntracedGuard untraced;
    const at::Tensor copy = copy_in_format(intercepted.variable_data(), kContiguous);
    target->set_allow_tensor_metadata_change(true);
    target->set_storage_keep_dtype(copy.storage());
    target->set_storage_offset(0);
  }
  target->empty_tensor_restride(kContiguous);
}

void end_broken_disguise(const at::Tensor& tensor) {
  DisguisedImpl* const disguise = DisguisedImpl::of(tensor);
  if (!disguise || !disguise->is_materialized()) return;
  stop_intercepting(tensor);
  disguise->update_what_was_saved();
}

void postpone(const at::Tensor& tensor, std::shared_ptr<const Recipe> recipe) {
  DisguisedImpl::of(tensor)->set_recipe(std::move(recipe));
}

std::shared_ptr<const Recipe> recipe_of(const at::Tensor& tensor) {
  const DisguisedImpl* impl = DisguisedImpl::of(tensor);
  return impl ? impl->recipe() : nullptr;
}

at::Tensor unwritten(at::IntArrayRef sizes, at::ScalarType type,
                     std::shared_ptr<const Recipe> recipe) {
  const at::Tensor stored = at::detail::make_tensor<c10::TensorImpl>(
      without_memory(), c10::DispatchKeySet(c10::DispatchKey::CPU),
      c10::scalarTypeToTypeMeta(type));
  stored.unsafeGetTensorImpl()->set_sizes_and_strides(sizes,
                                                      c10::get_channels_last_strides_2d(sizes));
  at::Tensor tensor = disguised(stored);
  postpone(tensor, std::move(recipe));
  return tensor;
}

at::Tensor ingredient(const at::Tensor& tensor) {
  const NoInterceptGuard inside;
  const at::AutoDispatchBelowADInplaceOrView unrecorded;
  at::Tensor copy = snapshot(tensor);
  stop_intercepting(copy);
  return copy;
}

void attach(const at::Tensor& tensor, std::shared_ptr<const ChannelSums> sums) {
  if (is_disguised(tensor)) DisguisedImpl::of(tensor)->set_sums(std::move(sums));
}

std::shared_ptr<const ChannelSums> sums_of(const at::Tensor& tensor) {
  const DisguisedImpl* impl = DisguisedImpl::of(tensor);
  return impl ? impl->sums() : nullptr;
}

std::shared_ptr<const Exposure> exposure_of(const at::Tensor& tensor) {
  return DisguisedImpl::of(tensor)->exposure();
}

}  // namespace stoker::dispatch
