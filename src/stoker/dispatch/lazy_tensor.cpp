#include "stoker/dispatch/lazy_tensor.h"

#include <c10/core/InferenceMode.h>

#include <utility>

namespace stoker::dispatch {

LazyTensorImpl::LazyTensorImpl(c10::Storage storage, const c10::TensorImpl& like,
                               const c10::VariableVersion& version, bool may_change)
    : TensorImpl(std::move(storage), like.key_set(), like.dtype()) {
  copy_tensor_metadata(&like, this, version, may_change);
  key_set_ = key_set_ | c10::DispatchKeySet(kInterceptKey);
}

bool LazyTensorImpl::has_storage() const {
  expose();
  return TensorImpl::has_storage();
}

const c10::Storage& LazyTensorImpl::storage() const {
  expose();
  return TensorImpl::storage();
}

c10::intrusive_ptr<c10::TensorImpl> LazyTensorImpl::shallow_copy_and_detach(
    const c10::VariableVersion& version, bool may_change) const {
  expose();
  const at::Tensor copy(TensorImpl::shallow_copy_and_detach(version, may_change));
  stop_intercepting(copy);
  return copy.getIntrusivePtr();
}

c10::intrusive_ptr<c10::TensorImpl> LazyTensorImpl::shallow_copy_and_detach(
    c10::VariableVersion&& version, bool may_change) const {
  return shallow_copy_and_detach(std::as_const(version), may_change);
}

bool is_ordinary(const at::Tensor& tensor) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet kUnusual({Key::Python, Key::Functionalize, Key::FuncTorchBatched,
                                          Key::FuncTorchGradWrapper, Key::Batched, Key::ZeroTensor,
                                          Key::Conjugate, Key::Negative});
  if (!tensor.defined() || tensor.is_nested()) return false;
  const auto* lazy = LazyTensorImpl::as<LazyTensorImpl>(tensor);
  return tensor.layout() == at::kStrided && !tensor.is_quantized() && !tensor.is_meta() &&
         (!lazy || lazy->is_materialized()) && tensor.has_storage() &&
         !tensor.key_set().has_any(kUnusual);
}

at::Tensor plain_tensor_over(c10::Storage storage, caffe2::TypeMeta type, at::IntArrayRef sizes,
                             at::IntArrayRef strides, int64_t offset) {
  const c10::InferenceMode ordinary(false);
  const c10::DispatchKeySet keys(
      c10::computeDispatchKey(std::nullopt, at::kStrided, storage.device()));
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, type);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return tensor;
}

}  // namespace stoker::dispatch
