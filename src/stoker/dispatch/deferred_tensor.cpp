#include "stoker/dispatch/deferred_tensor.h"

#include <ATen/EmptyTensor.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

#include "stoker/dispatch/lazy_tensor.h"
#include "stoker/dispatch/modes.h"

namespace stoker::dispatch {
namespace {

/// A view op asks for the storage, but reads nothing.
thread_local bool is_making_view = false;

class DeferredImpl final : public LazyTensorImpl {
 public:
  DeferredImpl(const c10::TensorImpl& like, std::shared_ptr<DeferredValues> values,
               const c10::VariableVersion& version, bool may_change = true)
      : LazyTensorImpl(like.unsafe_storage(), like, version, may_change),
        values_(std::move(values)) {}

  const std::shared_ptr<DeferredValues>& values() const { return values_; }
  bool is_materialized() const override { return values_->is_stored(); }

  using LazyTensorImpl::shallow_copy_and_detach;
  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(const c10::VariableVersion& version,
                                                         bool may_change) const override {
    if (!values_->is_stored() && !is_under_mode()) {
      return c10::make_intrusive<DeferredImpl>(*this, values_, version, may_change);
    }
    values_->store();
    return LazyTensorImpl::shallow_copy_and_detach(version, may_change);
  }

  void release_resources() override {
    TensorImpl::release_resources();
    values_.reset();
  }

  /// A node, by its address and its number. Holding it would keep a graph alive.
  std::pair<const void*, uint64_t> known_history;

 private:
  void expose() const override {
    if (!is_making_view && values_) values_->store();
  }

  std::shared_ptr<DeferredValues> values_;
};

std::pair<const void*, uint64_t> identity_of_history(const at::Tensor& tensor) {
  const auto& node = tensor.grad_fn();
  return {node.get(), node ? node->sequence_nr() : 0};
}

}  // namespace

at::Tensor unfilled(at::IntArrayRef sizes, at::IntArrayRef strides, at::TensorOptions options) {
  const size_t bytes = at::detail::computeStorageNbytes(sizes, strides, options.dtype().itemsize());
  c10::Storage storage(c10::Storage::use_byte_size_t(), bytes,
                       c10::DataPtr(nullptr, options.device()),
                       c10::GetAllocator(options.device().type()), /*resizable=*/true);
  return plain_tensor_over(std::move(storage), options.dtype(), sizes, strides, 0);
}

void give_memory_to(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.storage();
  if (!storage.data()) storage.set_data_ptr_noswap(storage.allocator()->allocate(storage.nbytes()));
}

at::Tensor deferred_tensor(const at::Tensor& unfilled, std::shared_ptr<DeferredValues> values) {
  return at::detail::make_tensor<DeferredImpl>(*unfilled.unsafeGetTensorImpl(), std::move(values),
                                               c10::VariableVersion(0));
}

at::Tensor as_unfilled(const at::Tensor& deferred) {
  return plain_tensor_over(deferred.unsafeGetTensorImpl()->unsafe_storage(), deferred.dtype(),
                           deferred.sizes(), deferred.strides(), deferred.storage_offset());
}

DeferredValues* deferred_values_of(const at::Tensor& tensor) {
  const auto* const impl = LazyTensorImpl::as<DeferredImpl>(tensor);
  return impl ? impl->values().get() : nullptr;
}

bool is_deferred(const at::Tensor& tensor) {
  const DeferredValues* const values = deferred_values_of(tensor);
  return values && !values->is_stored();
}

void store_deferred(const at::Tensor& tensor) {
  const DeferredValues* const values = deferred_values_of(tensor);
  if (!values) return;
  values->store();
  stop_intercepting(tensor);
}

// Another thread may have stored the tensor by now, so these three do not ask what kind it is.

bool has_known_history(const at::Tensor& deferred) {
  const auto& impl = static_cast<const DeferredImpl&>(*deferred.unsafeGetTensorImpl());
  return !deferred.requires_grad() ||
         (deferred.grad_fn() && impl.known_history == identity_of_history(deferred));
}

void note_history(const at::Tensor& deferred) {
  static_cast<DeferredImpl&>(*deferred.unsafeGetTensorImpl()).known_history =
      identity_of_history(deferred);
}

at::Tensor deferred_view(const at::Tensor& deferred, c10::function_ref<at::Tensor()> op) {
  namespace autograd = torch::autograd;
  const NoInterceptGuard inside;
  const auto done = c10::make_scope_exit(
      [outer = std::exchange(is_making_view, true)] { is_making_view = outer; });
  // torch gives the view its history, but not our kind of TensorImpl.
  const at::Tensor plain = op();
  const c10::TensorImpl& like = *plain.unsafeGetTensorImpl();
  at::Tensor view = at::detail::make_tensor<DeferredImpl>(
      like, static_cast<const DeferredImpl&>(*deferred.unsafeGetTensorImpl()).values(),
      like.version_counter(), like.allow_tensor_metadata_change());
  if (plain.is_view()) {
    const autograd::DifferentiableViewMeta& meta = *autograd::impl::get_view_autograd_meta(plain);
    view = autograd::make_variable_differentiable_view(
        view, autograd::ViewInfo(meta.get_backward_view().base_, nullptr, nullptr), std::nullopt,
        /*shared_view_info=*/true, meta.get_creation_meta());
  }
  if (plain.grad_fn())
    autograd::impl::set_gradient_edge(view, autograd::impl::gradient_edge(plain));
  if (has_known_history(deferred)) note_history(view);
  return view;
}

}  // namespace stoker::dispatch
