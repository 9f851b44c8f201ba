#include "stoker/runtime/marks.h"

namespace stoker::runtime {
namespace {

/// TensorImpl has no setter for its keys.
c10::DispatchKeySet& keys_of(const at::Tensor& tensor) {
  struct Protected : c10::TensorImpl {
    static constexpr auto keys() { return &Protected::key_set_; }
  };
  return tensor.unsafeGetTensorImpl()->*Protected::keys();
}

}  // namespace

void mark(const at::Tensor& tensor) { keys_of(tensor) = tensor.key_set() | kMark; }
void unmark(const at::Tensor& tensor) { keys_of(tensor) = tensor.key_set() - kMark; }

}  // namespace stoker::runtime
