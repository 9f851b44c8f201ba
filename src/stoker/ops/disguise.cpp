#include "stoker/ops/disguise.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/csrc/autograd/variable.h>

#include <atomic>
#include <mutex>

#include "stoker/dispatch/marks.h"
#include "stoker/ops/backward.h"
#include "stoker/ops/layout.h"

namespace stoker::ops {
namespace {

constexpr auto kContiguous = at::MemoryFormat::Contiguous;

/// No tracer or mode is to see a change of layout: without Stoker, it would not happen.
struct Unseen {
  c10::impl::ForceDispatchKeyGuard keys{c10::default_included_set, c10::default_excluded_set};
  c10::NoGradGuard no_grad;
};

c10::Storage without_memory() {
  return {c10::Storage::use_byte_size_t(), 0, c10::DataPtr(nullptr, at::kCPU),
          c10::GetCPUAllocator(), /*resizable=*/true};
}

class DisguisedImpl final : public c10::TensorImpl {
 public:
  explicit DisguisedImpl(const c10::TensorImpl& stored)
      : TensorImpl(c10::Storage(stored.storage()), stored.key_set(), stored.dtype()),
        stored_strides_(stored.strides()) {
    copy_tensor_metadata(&stored, this, stored.version_counter(),
                         /*allow_tensor_metadata_change=*/true);
    empty_tensor_restride(kContiguous);
    // Autograd would otherwise ask for a gradient's memory, to see whether it can add in place.
    is_non_overlapping_and_dense_ = false;
  }

  /// Null for any other kind of tensor.
  static DisguisedImpl* of(const at::Tensor& tensor) {
    return dispatch::is_marked(tensor) ? dynamic_cast<DisguisedImpl*>(tensor.unsafeGetTensorImpl())
                                       : nullptr;
  }

  bool is_in_order() const { return is_in_order_; }

  /// A marked tensor over the same memory, with no history.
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
    const Unseen unseen;
    at::Tensor old = unmarked_alias();
    storage_ = in_format(old, kContiguous).storage();
    storage_offset_ = 0;
    is_non_overlapping_and_dense_ = true;
    if (!old.storage().unique()) saved_ = std::move(old);
    is_in_order_ = true;
    if (is_exposed && exposure_) dispatch::unmark(exposure_->memory = alias(version_counter()));
  }

  /// Autograd does not notice a write to raw memory, and its backward pass reads the new values.
  void update_what_was_saved() {
    const std::scoped_lock lock(mutex_);
    const Unseen unseen;
    if (saved_.defined()) std::exchange(saved_, {}).copy_(unmarked_alias());
  }

  void forget_what_was_saved() {
    const std::scoped_lock lock(mutex_);
    saved_.reset();
  }

  // Every way to a tensor's memory that is not an op leads through one of these.

  bool has_storage() const override {
    expose();
    return TensorImpl::has_storage();
  }

  const c10::Storage& storage() const override {
    expose();
    return TensorImpl::storage();
  }

  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(const c10::VariableVersion& version,
                                                         bool may_change) const override {
    return shallow_copy_and_detach(c10::VariableVersion(version), may_change);
  }

  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(c10::VariableVersion&& version,
                                                         bool may_change) const override {
    expose();
    const at::Tensor copy(TensorImpl::shallow_copy_and_detach(std::move(version), may_change));
    dispatch::unmark(copy);
    return copy.getIntrusivePtr();
  }

  void release_resources() override {
    TensorImpl::release_resources();
    saved_.reset();
    recipe_.reset();
    exposure_.reset();
  }

 private:
  void expose() const { const_cast<DisguisedImpl*>(this)->put_in_order(/*is_exposed=*/true); }

  void prepare_memory() const {
    sums_.reset();
    if (!recipe_) return;
    const Unseen unseen;
    storage_.set_data_ptr_noswap(storage_.allocator()->allocate(numel() * itemsize()));
    storage_.set_nbytes(numel() * itemsize());
    recipe_->write(unmarked_alias());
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

  /// Not an inference tensor either, so that it can be written to in any mode.
  at::Tensor unmarked_alias() const {
    const c10::InferenceMode ordinary(false);
    const c10::DispatchKeySet keys(c10::computeDispatchKey(std::nullopt, at::kStrided, device()));
    at::Tensor tensor = at::detail::make_tensor<TensorImpl>(c10::Storage(storage_), keys, dtype());
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(
        sizes(), is_in_order_ ? strides() : at::IntArrayRef(stored_strides_), storage_offset_);
    return tensor;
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
  return impl && !impl->is_in_order();
}

bool was_disguised(const at::Tensor& tensor) {
  const auto* impl = dynamic_cast<const DisguisedImpl*>(tensor.unsafeGetTensorImpl());
  return impl && impl->is_in_order();
}

at::Tensor disguised(const at::Tensor& stored) {
  at::Tensor tensor = at::detail::make_tensor<DisguisedImpl>(*stored.unsafeGetTensorImpl());
  dispatch::mark(tensor);
  return with_history_of(stored, std::move(tensor));
}

at::Tensor undisguised(const at::Tensor& tensor) {
  return is_disguised(tensor) ? with_history_of(tensor, DisguisedImpl::of(tensor)->stored())
                              : tensor;
}

at::Tensor disguised_again(const at::Tensor& tensor) {
  if (!dispatch::is_marked(tensor) || tensor.is_contiguous()) return tensor;
  return dispatch::owner_of(c10::IValue(tensor)) ? tensor : disguised(tensor);
}

void put_in_order(const at::Tensor& marked) {
  DisguisedImpl* const disguise = DisguisedImpl::of(marked);
  dispatch::unmark(marked);
  if (disguise) {
    disguise->put_in_order();
    return disguise->forget_what_was_saved();
  }
  if (marked.is_view()) return;
  c10::TensorImpl* const target = marked.unsafeGetTensorImpl();
  if (!marked.is_contiguous()) {
    const Unseen unseen;
    const at::Tensor copy = in_format(marked.variable_data(), kContiguous);
    target->set_allow_tensor_metadata_change(true);
    target->set_storage_keep_dtype(copy.storage());
    target->set_storage_offset(0);
  }
  target->empty_tensor_restride(kContiguous);
}

void end_broken_disguise(const at::Tensor& tensor) {
  DisguisedImpl* const disguise = DisguisedImpl::of(tensor);
  if (!disguise || !disguise->is_in_order()) return;
  dispatch::unmark(tensor);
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
  const c10::impl::ExcludeDispatchKeyGuard inside(dispatch::kMark);
  const at::AutoDispatchBelowADInplaceOrView unrecorded;
  at::Tensor copy = snapshot(tensor);
  dispatch::unmark(copy);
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

}  // namespace stoker::ops
