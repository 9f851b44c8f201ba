#pragma once

#include <ATen/core/Tensor.h>

#include "stoker/dispatch/intercept.h"

namespace stoker::dispatch {

/// An intercepted tensor whose memory is not yet what its strides say. Every way to that memory
/// that is not an op, as `.data` and `data_ptr()` are, leads through an override here.
class LazyTensorImpl : public c10::TensorImpl {
 public:
  /// Null for any other kind of tensor, and for one that is no longer intercepted.
  template <class Kind>
  static Kind* as(const at::Tensor& tensor) {
    return is_intercepted(tensor) ? dynamic_cast<Kind*>(tensor.unsafeGetTensorImpl()) : nullptr;
  }

  virtual bool is_materialized() const = 0;

  bool has_storage() const final;
  const c10::Storage& storage() const final;
  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(const c10::VariableVersion& version,
                                                         bool may_change) const override;
  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(c10::VariableVersion&& version,
                                                         bool may_change) const override;

 protected:
  LazyTensorImpl(c10::Storage storage, const c10::TensorImpl& like,
                 const c10::VariableVersion& version, bool may_change);

  /// Makes the memory what the strides say, because it is about to be handed out.
  virtual void expose() const = 0;
};

/// A strided tensor with no subclass or wrapper, whose storage holds all that there is to it.
bool is_ordinary(const at::Tensor& tensor);

/// Made without an op. It is not an inference tensor, so that it can be written to in any mode.
at::Tensor plain_tensor_over(c10::Storage storage, caffe2::TypeMeta type, at::IntArrayRef sizes,
                             at::IntArrayRef strides, int64_t offset);

}  // namespace stoker::dispatch
