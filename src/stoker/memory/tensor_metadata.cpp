#include "stoker/memory/tensor_metadata.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/DeviceGuard.h>

namespace stoker::memory {
namespace {

c10::DispatchKeySet keys_for(c10::Device device) {
  return c10::DispatchKeySet(c10::computeDispatchKey(std::nullopt, at::kStrided, device));
}

}  // namespace

TensorMetadata::TensorMetadata(const at::Tensor& tensor)
    : keys_(tensor.key_set()),
      type_(tensor.dtype()),
      sizes_(tensor.sizes()),
      strides_(tensor.strides()),
      offset_(tensor.storage_offset()),
      mark_(tensor.unsafeGetTensorImpl()->get_backend_meta_intrusive_ptr()) {}

at::Tensor TensorMetadata::at_start_of(c10::Storage storage) const {
  const c10::DispatchKeySet keys = keys_for(storage.device());
  return over(std::move(storage), keys, 0);
}

at::Tensor TensorMetadata::over(c10::Storage storage, c10::DispatchKeySet keys,
                                int64_t offset) const {
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, type_);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes_, strides_, offset);
  if (mark_) tensor.unsafeGetTensorImpl()->set_backend_meta(mark_);
  return tensor;
}

void Version::check() const {
  TORCH_CHECK(is_current(),
              "one of the variables needed for gradient computation has been modified by an "
              "inplace operation; change a copy of it instead");
}

at::Tensor bytes_of(const c10::Storage& storage, int64_t first, int64_t count) {
  at::Tensor bytes = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(storage), keys_for(storage.device()), caffe2::TypeMeta::Make<uint8_t>());
  bytes.unsafeGetTensorImpl()->set_sizes_contiguous({count});
  bytes.unsafeGetTensorImpl()->set_storage_offset(first);
  return bytes;
}

at::Tensor bytes_of(const c10::Storage& storage) { return bytes_of(storage, 0, size_of(storage)); }

at::Tensor bytes_spanned_by(const at::Tensor& tensor) {
  const size_t count =
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.element_size());
  return bytes_of(tensor.storage(), tensor.storage_offset() * tensor.element_size(),
                  static_cast<int64_t>(count));
}

c10::Storage new_storage(int64_t bytes, c10::Device device) {
  const c10::DeviceGuard there(device);
  return {c10::Storage::use_byte_size_t(), bytes, c10::GetAllocator(device.type()),
          /*resizable=*/true};
}

}  // namespace stoker::memory
