#pragma once

#include <ATen/core/Tensor.h>

#include "stoker/dispatch/lazy_tensor.h"

namespace stoker::memory {

using dispatch::is_ordinary;

/// A tensor without its storage.
class TensorMetadata {
 public:
  explicit TensorMetadata(const at::Tensor& tensor);

  /// The tensor again, at its old place in `storage` or at the start.
  at::Tensor within(c10::Storage storage) const { return over(std::move(storage), keys_, offset_); }
  at::Tensor at_start_of(c10::Storage storage) const;

 private:
  at::Tensor over(c10::Storage storage, c10::DispatchKeySet keys, int64_t offset) const;

  c10::DispatchKeySet keys_;
  caffe2::TypeMeta type_;
  c10::DimVector sizes_;
  c10::DimVector strides_;
  int64_t offset_;
  c10::intrusive_ptr<c10::BackendMeta> mark_;  ///< Such as that it was once disguised.
};

/// Notices that a tensor has been changed in place, without keeping it alive.
class Version {
 public:
  explicit Version(const at::Tensor& tensor)
      : Version(tensor.unsafeGetTensorImpl()->version_counter()) {}

  bool is_current() const { return !counter_.enabled() || counter_.current_version() == value_; }

  /// The same tensor's, as it is now.
  Version renewed() const { return Version(counter_); }

  /// Throws what autograd would of a saved tensor.
  void check() const;

  /// For a tensor that has been given its old values back.
  void restore() const {
    if (counter_.enabled()) c10::VariableVersion(counter_).set_version(value_);
  }

 private:
  explicit Version(c10::VariableVersion counter)
      : counter_(std::move(counter)), value_(counter_.enabled() ? counter_.current_version() : 0) {}

  c10::VariableVersion counter_;
  uint32_t value_;
};

/// A range of a storage, as a flat tensor of bytes. No op is dispatched to make it.
at::Tensor bytes_of(const c10::Storage& storage, int64_t first, int64_t count);
at::Tensor bytes_of(const c10::Storage& storage);

/// From the tensor's first element to its last.
at::Tensor bytes_spanned_by(const at::Tensor& tensor);

inline int64_t size_of(const c10::Storage& storage) {
  return static_cast<int64_t>(storage.nbytes());
}

c10::Storage new_storage(int64_t bytes, c10::Device device);

}  // namespace stoker::memory
